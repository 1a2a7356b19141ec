"""What an agent says to its keepers and workers, and what they answer.

A message travels as a plain tuple: its kind, then its fields. An agent that was started before an
upgrade talks to keepers and workers from after it, so kinds and the order of fields never change.

A keeper knows each command by its attempt, and its worker by `WORKER`.

Two frames pass with every call, so no object is made for them. Their fields are the parameters of
the function that takes each: `WorkerProcess._serve` for a call, and `WorkerSlot._on_result` for its
result. Those of a range are the parameters of `WorkerProcess._serve_range`.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

from sexton.contain import shortage
from sexton.contain.channel import Frame, Payload
from sexton.contain.limits import Limits
from sexton.contain.output_files import OutputPaths

WORKER = 0
RESULT = "result"  # the kind of a call's result
RANGE = "range"  # the kind of a range of calls; a single call has none


class RunCommand(NamedTuple):
    base_env: dict[bytes, bytes] | None  # for this and later commands; None keeps the last one
    attempt: int
    argv: list[bytes]
    input: Payload | None
    cwd: bytes
    env: dict[bytes, bytes]  # added to the base
    grace_s: float
    capture: bool
    live: bool  # its output is in files from the first byte, for others to read
    # An agent of version 0.1.0 sends none of the rest.
    output_paths: OutputPaths | None = None
    umask: int | None = None  # these two come with `base_env`, and last as long
    limits: Limits = ()
    cpus: tuple[int, ...] = ()  # to which it is pinned


class StopTree(NamedTuple):
    attempt: int
    grace_s: float


class SignalMain(NamedTuple):
    attempt: int
    signum: int


class SignalMainUnreported(SignalMain):
    """No `SignalSent` follows, so it is no event in the job's history."""


class MeasureMemory(NamedTuple):
    attempt: int
    limit: int


class SetFence(NamedTuple):
    """At the deadline the keeper acts as if its agent had died, even if that is only frozen."""

    deadline: float
    is_boot_time: bool = False  # an agent of version 0.1.0 means `time.monotonic`


class Adopt(NamedTuple):
    """Another daemon has started this process for the job. It and its marked kin are members."""

    attempt: int
    pid: int
    start: int


class AdoptionAnswered(NamedTuple):
    is_adopted: bool  # or else the job is ending, and the process must not go on


class KeeperHello(NamedTuple):
    pid: int
    start: int


class SweepingLeftovers(NamedTuple):
    """The main process has ended, and left others behind."""

    attempt: int


class SignalSent(NamedTuple):
    attempt: int
    signum: int
    pids: list[int]


class SignalCaught(NamedTuple):
    """The keeper was signalled from outside."""

    stops_worker: bool  # as the keeper of an external worker does


class MemoryMeasured(NamedTuple):
    attempt: int
    size: int


class TreeStuck(NamedTuple):
    attempt: int
    pids: list[int]  # they outlived SIGKILL


class TreeEnded(NamedTuple):
    attempt: int
    returncode: int  # as in subprocess
    leftovers: int
    wall_s: float
    error: str  # what the keeper could not do for the job
    stdout: Payload = b""
    stderr: Payload = b""
    cpu_s: float = 0.0
    peak_bytes: int = 0  # of the largest process


class NotStarted(NamedTuple):
    """The keeper or the worker cannot go on, and ends. What it has claimed has not begun."""

    why: str
    is_shortage: bool


def not_started(error: OSError) -> NotStarted:
    is_shortage = shortage.is_shortage(error)
    return NotStarted(shortage.describe(error) if is_shortage else str(error), is_shortage)


class ForkAnswered(NamedTuple):
    """The fork server has dealt with the oldest request."""


class KeeperSwept(NamedTuple):
    """From the fork server: the keeper is dead, and has left nothing there."""


class WorkerSetup(NamedTuple):
    """The first frame that a worker gets. Like the calls that follow it, it has no kind."""

    env: dict[bytes, bytes]
    cwd: bytes
    path: list[bytes]
    argv: list[bytes]
    initializer: Payload | None
    preload: tuple[str, ...]
    authkey: bytes
    max_tasks: int | None
    memory: int
    logs: tuple[str, str] | None
    # An agent of version 0.1.0 sends none of the rest.
    number: int = 0  # of the worker on its node
    # Begins with the unfinished line of its stdout, behind two bytes of length. A stack may follow
    # from STACK_OFFSET on, after a crash or a SIGURG.
    crash_file: str | None = None
    settings: Payload | None = None
    sources: Payload | None = None
    imports_script: bool = False
    private: bool = False
    durable: bool = True
    is_retry: bool = False
    is_remote: bool = False
    workers: int = 0
    result_prefix: bytes = b""  # with an attempt's id, it is SEXTON_RESULT
    umask: int | None = None
    limits: Limits = ()
    is_actor: bool = False
    cpus: tuple[int, ...] = ()  # to which it is pinned
    mpi_ranks: int = 0  # on all nodes; with any, the worker only looks after those of its node
    mpi_server: tuple[bytes, ...] = ()  # what it runs in place of `mpiexec`, on a later node


STACK_OFFSET = 4096
# With this after it, the crash file's name is that of a file with the id of an actor's call. SIGIO
# then cancels that call, if it is the one that runs.
CANCEL_SUFFIX = ".cancel"


class WorkerHello(NamedTuple):
    pid: int


class WorkerReady(NamedTuple):
    """Its initializer has returned."""


class InitializerFailed(NamedTuple):
    traceback: str


class CallProgress(NamedTuple):
    attempt: int
    value: bytes


class RangeResults(NamedTuple):
    """Of calls of a range that have returned, each after the other, and left nothing."""

    attempt: int  # the first
    values: list[bytes]
    walls_s: list[float]
    cpu_s: float  # of all together
    peak_bytes: int


RelayKind = Literal["record", "register", "unregister"]
RelayFunction = Callable[[RelayKind, bytes], None]


class RelayToClient(NamedTuple):
    kind: RelayKind
    data: bytes


TO_KEEPER = {
    "run": RunCommand,
    "stop": StopTree,
    "signal": SignalMain,
    "hint": SignalMainUnreported,
    "measure": MeasureMemory,
    "fence": SetFence,
    "adopt": Adopt,
}
FROM_KEEPER = {
    "hello": KeeperHello,
    "sweeping": SweepingLeftovers,
    "sent": SignalSent,
    "caught": SignalCaught,
    "measured": MemoryMeasured,
    "stuck": TreeStuck,
    "ended": TreeEnded,
    "adopted": AdoptionAnswered,
    "not started": NotStarted,
}
# Each frame begins with the mark of a keeper, for whom it may also report on the orphans.
FROM_FORK_SERVER = FROM_KEEPER | {"answered": ForkAnswered, "swept": KeeperSwept}
FROM_WORKER = {
    "hello": WorkerHello,
    "ready": WorkerReady,
    "broken": InitializerFailed,
    "report": CallProgress,
    "results": RangeResults,
    "relay": RelayToClient,
    "not started": NotStarted,
}
_KINDS = {cls: kind for kind, cls in (*FROM_WORKER.items(), *FROM_FORK_SERVER.items())}
_KINDS |= {cls: kind for kind, cls in TO_KEEPER.items()}


def encode(message: NamedTuple) -> Frame:
    return (_KINDS[type(message)], *message)


def decode(frame: Frame, kinds: dict[str, type]) -> object:
    """None if `kinds` lacks the frame's kind."""
    return kinds[frame[0]](*frame[1:]) if frame[0] in kinds else None
