"""A pilot: an allocation from an engine, with one agent on each of its nodes."""

from typing import Literal

from sexton.model.jobs import Data, Id
from sexton.model.nodes import Setup

PilotState = Literal["pending", "running", "stopping", "done", "killed", "failed"]
PilotVerb = Literal["drain", "cancel", "kill"]
FINAL_PILOT: frozenset[PilotState] = frozenset({"done", "killed", "failed"})
# What an agent says as it leaves in time for its allocation's end.
TIME_UP = "its time limit is near"


def margin_s(left_s: float) -> float:
    """How long before its end a pilot cancels itself."""
    return min(max(left_s / 10, 1.0), 120.0, left_s / 2)


class Request(Data):
    """What a user asked for. With `auto`, it stands for up to `most` such pilots."""

    engine: str
    nodes: int
    time_s: float | None
    agent: Setup  # its CPUs, memory and GPUs are also what the engine is asked for, on each node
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


class Pilot(Data):
    """As the core holds it, and as the journal stores it."""

    id: Id
    request: Request
    owner: int | None  # the private pool with which it ends
    parent: int | None = None  # the automatic request that made it
    state: PilotState = "pending"
    reason: str = ""
    verb: PilotVerb | None = None  # the harshest that was asked
    doomed: bool = False  # it is being withdrawn because it can never start
    handed_over: bool = False  # the engine may have heard of it
    engine_id: str | None = None
    door: tuple[str, int] | None = None  # where its agents connect
    joined: int = 0
    worked: bool = False
    failures: int = 0  # in a row, of an automatic request's pilots


class Sighting(Data):
    """What an engine says of one allocation."""

    engine_id: str
    state: Literal["pending", "hopeless", "running", "gone"]
    words: str = ""
    certain: bool = True  # if it is gone: so are its processes, and not just out of touch
    ended: int = 0  # if it runs: on at least this many nodes the command has already ended


class Allocation(Data):
    """What an engine is told of a pilot."""

    name: str  # unique among all services, and known before the engine gives an id
    directory: str  # its own, for its log and its ticket
    request: Request
    engine_id: str | None = None
    running: bool = False
    joined: bool = False  # an agent has, so it may have had jobs


class Call(Data):
    """To the process that runs the engines."""

    id: int
    verb: Literal["submit", "poll", "cancel", "kill"]
    prefix: str  # of the names of all this service's allocations
    allocations: list[Allocation]


class Reply(Data):
    id: int
    error: str = ""
    engine_id: str | None = None
    sightings: dict[str, Sighting] = {}  # noqa: RUF012 (msgspec copies it)
    fastest_s: float = 1.0
    slowest_s: float = 30.0
