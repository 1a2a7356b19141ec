"""What a node offers, and how its agent was asked to run."""

from typing import Annotated

from msgspec import Meta, Struct

from sexton.model.jobs import ArrayRecord, File, Id, Name

DEFAULT_LEASE_S = 300.0
DEFAULT_HOOK_TIMEOUT_S = 600.0


class NodeSetup(ArrayRecord):
    """An agent's settings. None means that it detects the amount."""

    name: str | None = None
    cpus: int | None = None
    memory: int | None = None
    gpus: tuple[str, ...] | int | None = None  # devices, or how many
    resources: tuple[tuple[str, int], ...] = ()
    prolog: tuple[bytes, ...] = ()
    housekeeping: tuple[bytes, ...] = ()
    hook_timeout_s: float = DEFAULT_HOOK_TIMEOUT_S
    cwd: bytes = b"/"  # where those two run
    containment: str | None = None  # None leaves it to the agent's environment
    code: File | None = None  # a private pool's own modules, for calls that have none with them


class AgentId(ArrayRecord):
    """Which agent speaks for a node."""

    # Names an unbroken record of the node's attempts: one spool, in one boot of one machine.
    spool: str
    pid: Id
    start: int
    machine: tuple[str, str, str]  # host, boot and pid namespace


class NodeInfo(ArrayRecord):
    name: Name
    agent: AgentId
    cpus: Id
    gpus: Annotated[int, Meta(ge=0, le=1024)] = 0  # devices
    counts: dict[Name, Id] = {}  # noqa: RUF012 (msgspec copies it) `memory`, and named resources
    python: str = ""
    containment: str = ""
    hooks: bool = False  # it has a prolog or housekeeping
    pilot: Id | None = None
    cores: Id = 0  # to which jobs can be pinned
    threads: Annotated[int, Meta(gt=0)] = 1  # the CPUs that each of those has at least
    slurm_name: str = ""


class ControllerSettings(Struct):
    """How a controller is to run. A service's are kept from `up` to `down`."""

    setup: NodeSetup | None = None  # of its local agent
    listen: tuple[str, int] | None = None
    lease_s: float = DEFAULT_LEASE_S
    release_after_s: float = 0.0
    client: tuple[int, int] | None = None  # the process whose private pool this is
    owner: int | None = None  # and the name that it goes by
    shared: tuple[tuple[str, int], ...] = ()  # resources that belong to no node
