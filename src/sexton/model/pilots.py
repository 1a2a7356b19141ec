"""A pilot: an allocation from an engine, with one agent on each of its nodes."""

from typing import Literal

from sexton.model.jobs import ArrayRecord, Id
from sexton.model.nodes import NodeSetup

PilotState = Literal["pending", "running", "stopping", "done", "killed", "failed"]
PilotStopMode = Literal["drain", "cancel", "kill"]
FINAL_PILOT: frozenset[PilotState] = frozenset({"done", "killed", "failed"})


class HeldJob(ArrayRecord):
    """A scheduler's job that the user already has, for the engine `here`."""

    engine: str
    id: str
    cpus: list[int]  # on each of the pilot's hosts, or 0 where that is not known


class PilotSpec(ArrayRecord):
    """What a user asked for. With `auto`, it stands for up to `most` such pilots."""

    engine: str
    nodes: int
    time_s: float | None
    agent: NodeSetup  # its CPUs, memory and GPUs are also asked of the engine, for each node
    hosts: list[str]
    address: str | None
    arguments: list[bytes]  # for the engine
    setup: list[bytes]  # shell lines to run before the agent
    command: list[bytes]  # starts sexton on a node
    python: str  # the client's version
    env: dict[bytes, bytes]
    cwd: bytes
    auto: bool = False
    most: int = 1
    idle_s: float = 60.0
    own_python: bool = True  # `command` is the client's interpreter, and not one that it named
    margin_s: float | None = None  # so long before its limit, its jobs are told to stop
    tunnel: bool = False  # its agents reach the controller through ssh
    install: bool = False  # sexton is copied to its hosts
    pe: str | None = None  # Grid Engine's parallel environment
    held: HeldJob | None = None


class PilotRecord(ArrayRecord):
    """As the core holds it, and as the journal stores it."""

    id: Id
    request: PilotSpec
    owner: int | None  # the private pool with which it ends
    parent: int | None = None  # the automatic request that made it
    state: PilotState = "pending"
    reason: str = ""
    stop_mode: PilotStopMode | None = None  # the harshest that was asked
    unstartable: bool = False  # it is being withdrawn because it can never start
    submitted: bool = False  # the engine may have heard of it
    engine_id: str | None = None
    address: tuple[str, int] | None = None  # where its agents connect
    joined: int = 0
    worked: bool = False
    failures: int = 0  # in a row, of an automatic request's pilots
    ran_out: bool = False  # it was stopped for being idle, or at its time limit
    refusals: int = 0  # in a row, of a kind that may pass; it is submitted again
    suspended: bool = False  # by its engine, so that its nodes cannot speak
    blameless: bool = False  # it failed for a cause that the next need not meet


class AllocationStatus(ArrayRecord):
    """What an engine says of one allocation."""

    engine_id: str
    state: Literal["pending", "hopeless", "running", "suspended", "gone", "unknown"]
    words: str = ""
    certain: bool = True  # if it is gone: so are its processes, and not just out of touch
    ended: int = 0  # if it runs: on at least this many nodes the command has already ended
    temporary: bool = False  # if it is gone: the cause was not in the request, as a node's failure
    seen_with: str = ""  # the name of an allocation that is on the same cluster


class Allocation(ArrayRecord):
    """What an engine is told of a pilot."""

    name: str  # unique among all services, and known before the engine gives an id
    directory: str  # its own, for its log and its ticket
    request: PilotSpec
    engine_id: str | None = None
    running: bool = False
    joined: bool = False  # an agent has, so it may have had jobs
    is_live: bool = True  # the audit also asks about pilots that have ended
    is_silent: bool = False  # one of its agents has not been heard for a while
