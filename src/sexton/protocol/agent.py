"""What the controller and its agents say to each other.

Every instruction and report names an attempt, so it is safe to repeat, and a stale one cannot touch
a newer attempt of the same job. On several nodes, each rank is an attempt with an id of its own.

So is each call of a range. A message with a `count` is about so many attempts from the one that it
names, however its receiver has split them by now. A list of attempts names every one.
"""

from typing import Literal

from sexton.model.jobs import (
    ArrayRecord,
    Context,
    Count,
    FileName,
    Id,
    Options,
    Outcome,
    OutputStream,
    Reason,
)
from sexton.model.nodes import AgentId, NodeInfo
from sexton.model.tasks import JobValues, Task, count_of

# To withdraw is to cancel only if the job has not begun.
StopMode = Literal["withdraw", "cancel", "kill"]


class DefineContext(ArrayRecord, tag=20):
    """Lets later assignments name a context by its id."""

    context: Context
    forget_others: bool


class Assign(ArrayRecord, tag=21):
    """The attempts of one lane run one after another, in the order of their assignment."""

    attempt: int
    lane: int
    job: int
    number: int  # of this attempt among its job's, from 1
    context: int
    task: Task
    options: Options
    devices: tuple[int, ...] = ()  # positions among the node's GPUs
    rank: int = 0
    hosts: tuple[str, ...] = ()
    values: dict[int, JobValues] | None = None  # of the jobs among its arguments
    # It may run only in the worker that was started for this attempt: an actor's, or a warm one.
    follows: int = 0
    slurm_names: tuple[str, ...] = ()  # of its `hosts`

    @property
    def count(self) -> int:
        return count_of(self.task)


class MoreValues(ArrayRecord, tag=74):
    """Those of the next `Assign` that would not fit into its frame."""

    values: dict[int, JobValues]


class StopAttempt(ArrayRecord, tag=22):
    attempt: int
    stop_mode: StopMode
    count: Count = 1


class SignalAttempt(ArrayRecord, tag=23):
    """The one instruction that is never repeated."""

    attempt: int
    signal: int


class StopHousekeeping(ArrayRecord, tag=24):
    attempt: int


class Acknowledge(ArrayRecord, tag=25):
    """The ends of these attempts are in the journal, so their node may forget them."""

    attempts: list[int]


class Welcome(ArrayRecord, tag=26):
    lease_s: float | None  # None on the controller's own machine


class Refuse(ArrayRecord, tag=27):
    why: str
    holder: AgentId | None = None  # it has the name until its lease ends, unless it is proven dead
    for_now: bool = False


class Leave(ArrayRecord, tag=28):
    stop_mode: Literal["drain", "cancel", "kill"]


class Started(ArrayRecord, tag=30):
    """Left out for an attempt that is over before the agent gets to say so."""

    attempt: Id


class Stopping(ArrayRecord, tag=31):
    attempt: Id
    cause: Reason | None  # None: the main process ended by itself, and its leftovers are swept


class Stuck(ArrayRecord, tag=32):
    attempt: Id
    pids: tuple[int, ...]


class Finished(ArrayRecord, tag=33):
    """The only proof of death: every process of the attempt is gone."""

    attempt: Id
    outcome: Outcome
    housekeeping: bool = False  # `Cleaned` follows
    is_warm: bool = False  # until then its worker lives on, and has the grant
    count: Count = 1

    def __post_init__(self) -> None:
        values, walls_s = self.outcome.values, self.outcome.walls_s
        if (values or walls_s) and not len(values or ()) == len(walls_s or ()) == self.count > 1:
            raise ValueError("a range needs a result for each of its calls")


class Returned(ArrayRecord, tag=34):
    """These attempts never began, and never will."""

    attempts: list[Id]


class Signalled(ArrayRecord, tag=35):
    attempt: Id
    signal: int
    pids: tuple[int, ...]
    index: int = 0  # among the attempt's, so that a repeat is known


class Cleaned(ArrayRecord, tag=36):
    attempt: Id
    error: str = ""
    count: Count = 1


class Serving(ArrayRecord, tag=37):
    """The actor has been made, and takes calls."""

    attempt: Id


# What an agent keeps, and says again on each connection, until the attempt is acknowledged.
Report = Started | Stopping | Stuck | Signalled | Finished | Cleaned | Serving


class Join(ArrayRecord, tag=40):
    info: NodeInfo
    holds: list[Id]  # every attempt that it was given and that has not been acknowledged
    leaving: bool = False
    replaces: str | None = None  # the spool of an agent that it has proven dead
    left_s: float | None = None  # until it stops, for its allocation's time limit
    grace_s: float = 0.0  # that a job still gets if it is told to stop only then


class Leaving(ArrayRecord, tag=41):
    why: str
    is_time_up: bool = False  # its allocation is about to end


class Left(ArrayRecord, tag=42):
    """The agent's last message."""

    orderly: bool = True


class Ping(ArrayRecord, tag=43):
    """The controller sends it back."""

    sent_at: float


class ReadFile(ArrayRecord, tag=50):
    """Either side fetches the other's files, a piece at a time."""

    name: FileName
    offset: Id


class FileChunk(ArrayRecord, tag=51):
    name: FileName
    offset: Id
    data: bytes
    error: str = ""


class TailOutput(ArrayRecord, tag=52):
    """Asks for what a running attempt has written."""

    query_id: int
    attempt: int
    stream: OutputStream
    offset: int
    last: int = 0  # if more than so many bytes follow the offset, it skips to those


class ScanProcesses(ArrayRecord, tag=53):
    """Asks which attempts the node holds, and what else it finds in the process table."""

    query_id: int


class OutputTail(ArrayRecord, tag=54):
    query_id: int
    data: bytes
    skipped: int = 0


class Stray(ArrayRecord):
    """A process with the agent's mark that belongs to nothing that the agent runs."""

    pid: int
    start: int
    job: Id | None  # from its environment


class ScanResult(ArrayRecord, tag=55):
    query_id: int
    holds: list[Id]
    strays: list[Stray]


class KillStrays(ArrayRecord, tag=56):
    """Kills processes that a scan found, and that belong to no attempt."""

    processes: list[tuple[int, int]]


class WarmWorkers(ArrayRecord, tag=57):
    """Workers will soon be needed for this."""

    context: Context


class RetireWorkers(ArrayRecord, tag=58):
    """This pool's client has left, so its idle workers may end."""

    pool: int
    busy_too: bool = False  # it has not left, and wants each worker replaced after its call


class SetCpus(ArrayRecord, tag=59):
    cpus: int


class Resized(ArrayRecord, tag=60):
    cpus: Id


class QueryWorkers(ArrayRecord, tag=61):
    query_id: int


class WorkerList(ArrayRecord, tag=62):
    query_id: int
    workers: list[tuple[int, int | None, str, int | None, bool]]  # id, pid, state, job, external


class Progress(ArrayRecord, tag=63):
    attempt: Id
    value: bytes


class Tunnel(ArrayRecord, tag=64):
    """Bytes between the controller and a job that submits jobs. None ends the connection."""

    id: Id
    attempt: Id
    data: bytes


class QueryProcesses(ArrayRecord, tag=70):
    query_id: int
    attempt: int


class ProcessInfo(ArrayRecord):
    """One process of a running attempt."""

    pid: int
    parent: int
    status: str
    cpu_s: float
    resident_bytes: int
    command: str


class ProcessList(ArrayRecord, tag=71):
    query_id: int
    members: list[ProcessInfo]  # the first of them, parents before their children
    count: int


class Relayed(ArrayRecord, tag=80):
    """From a worker to the client of its pool, which gets it as it is. It is not journalled."""

    pool: int
    kind: Literal["stdout", "stderr", "record", "register", "unregister"]
    data: bytes  # output, a pickled log record, or the name of a SharedMemory
    job: int = 0
    number: int = 0  # of the attempt
    offset: int = 0  # in its output


class Exited(ArrayRecord, tag=72):
    """Its processes are gone, but `Finished` is delayed. The next job of its lane may start."""

    attempt: Id


class NotServing(ArrayRecord, tag=75):
    """The actor takes no more calls. The report of its end may be delayed."""

    attempt: Id


class Launch(ArrayRecord, tag=76):
    """From a job's first node, through the controller: start this on the node of that rank.

    It is repeated until `LaunchEnded` comes back. On its way, `attempt` becomes the receiver's.
    """

    attempt: Id
    rank: Id
    id: Id
    command: bytes  # for a shell
    cwd: bytes
    env: dict[bytes, bytes | None]  # what the job has set or unset since it started
    home: bytes = b""  # the job's first directory, if sexton made that on the first node


class LaunchEnded(ArrayRecord, tag=77):
    attempt: Id
    id: Id
    status: int


class Shortage(ArrayRecord, tag=73):
    """The node cannot start all that it is given. It is sent again on each connection."""

    why: str  # names the limit that is in the way; empty once it has passed


NodeRequest = (
    TailOutput | ScanProcesses | KillStrays | WarmWorkers | RetireWorkers | SetCpus
    | QueryWorkers | QueryProcesses
)  # fmt: skip
Instruction = Assign | StopAttempt | SignalAttempt | StopHousekeeping | Leave
ToAgent = (
    Instruction | NodeRequest | DefineContext | Acknowledge | Welcome | Refuse | Ping | ReadFile
    | FileChunk | Tunnel | MoreValues | Launch | LaunchEnded
)  # fmt: skip
FromAgent = (
    Report | Returned | Join | Leaving | Left | Ping | ReadFile | FileChunk | OutputTail
    | ScanResult | Resized | WorkerList | Progress | Tunnel | ProcessList | Exited | Relayed
    | Shortage | NotServing | Launch | LaunchEnded
)  # fmt: skip
