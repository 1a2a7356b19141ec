"""What clients and the controller say to each other."""

from typing import Any

from sexton.model.groups import Numbers
from sexton.model.jobs import (
    ArrayRecord,
    Context,
    Count,
    File,
    FileName,
    Final,
    Id,
    Options,
    OutputStream,
    State,
)
from sexton.model.nodes import NodeSetup
from sexton.model.pilots import PilotSpec, PilotStopMode
from sexton.model.tasks import JobValues, Task
from sexton.protocol.agent import Relayed, StopMode


class Hello(ArrayRecord, tag=5):
    """A client numbers its submits, so that one which it sends again is recognized."""

    owner: Id
    serial: Id = 0  # of the next submit
    since: Id | None = None  # on a new connection: no job up to this id is a submit that follows


class UseContext(ArrayRecord, tag=1):
    """The submits that follow on this connection have this context."""

    context: Context


class Submit(ArrayRecord, tag=2):
    """Of a range, the client is told the first id."""

    task: Task
    options: Options
    name: str = ""
    # It also comes after these submits, whose ids its client does not know yet. 1 is the last one.
    after_submits: tuple[Id, ...] = ()
    params: bytes = b""
    numbers: Numbers | None = None  # makes it a range of commands


class Answered(ArrayRecord, tag=9):
    """The client knows the ids of its submits before this one, and will name them by those."""

    serial: Id


class Stop(ArrayRecord, tag=3):
    stop_mode: StopMode
    jobs: list[Id] | None = None  # None means all that this client submitted
    count: Count = 1  # so many from each of those


class Quit(ArrayRecord, tag=4):
    """Ends a private pool, and whatever still runs in it."""

    force: bool


class Watch(ArrayRecord, tag=6):
    """Asks for the state of these jobs, now and as it changes."""

    jobs: list[Id]
    own: bool = False


class Selection(ArrayRecord):
    ranges: list[tuple[Id, Id]] | None = None  # with both ends; None means all
    states: list[State] | None = None
    lenient: bool = False  # an id that names no job is no error
    group: str | None = None
    where: list[tuple[str, str]] = []  # noqa: RUF012 (msgspec copies it) params and their values
    # An id stands for its input's latest job, and jobs come in the order of their inputs.
    by_input: bool = False
    preempted: bool = False  # jobs that were cancelled for that reason are added to `states`


class Status(ArrayRecord, tag=1):
    pass


class ListJobs(ArrayRecord, tag=2):
    """One page, and where the next begins."""

    selection: Selection
    after: Id = 0  # the `next` of the page before
    in_full: bool = False


class ShowJob(ArrayRecord, tag=3):
    job: Id


class AwaitJobs(ArrayRecord, tag=4):
    """Answered once they are final."""

    selection: Selection
    stop_mode: StopMode | None = None  # what to do to them first
    patient: bool = False  # it waits for those that are stuck too


class SignalJobs(ArrayRecord, tag=5):
    selection: Selection
    signal: int


class RetryJobs(ArrayRecord, tag=6):
    selection: Selection
    options: Options | None = None
    changed: tuple[str, ...] = ()  # the fields of those that replace each job's own


class ForgetJobs(ArrayRecord, tag=7):
    selection: Selection
    older_than_s: float | None = None


class ListEvents(ArrayRecord, tag=8):
    job: Id | None
    after: Id
    wait: bool  # until there is one


class ReadOutput(ArrayRecord, tag=9):
    job: Id
    stream: OutputStream
    offset: Id
    attempt: int  # the number of the one that the offset is in
    only_that: bool = False  # or else it goes on to the latest attempt
    last: Id = 0  # if more than so many bytes follow the offset, it skips to those


class ListNodes(ArrayRecord, tag=10):
    pass


class EnsureAgent(ArrayRecord, tag=11):
    """Starts the local agent if it is missing. Answered once it is ready."""

    setup: NodeSetup | None = None


class Down(ArrayRecord, tag=12):
    timeout_s: float


class Explain(ArrayRecord, tag=13):
    """Why no node could run such a job, if so."""

    options: Options
    python: str | None  # of a client on another machine


class Drain(ArrayRecord, tag=14):
    node: str
    reason: str | None  # None undrains


class ListHousekeeping(ArrayRecord, tag=15):
    pass


class KillHousekeeping(ArrayRecord, tag=16):
    job: Id | None
    node: str | None


class Audit(ArrayRecord, tag=17):
    fix: bool


class AddPilot(ArrayRecord, tag=18):
    request: PilotSpec
    shares_files: bool = True  # or else its client's interpreter and environment are of no use


class ListPilots(ArrayRecord, tag=19):
    pass


class AwaitPilots(ArrayRecord, tag=20):
    """Stops them, and is answered once they are final."""

    stop_mode: PilotStopMode
    pilots: list[Id] | None


class ReadPilotLog(ArrayRecord, tag=21):
    pilot: Id


class ListWorkers(ArrayRecord, tag=22):
    pass


class Resize(ArrayRecord, tag=23):
    node: str | None  # None is the one on the controller's machine
    cpus: Id


class AwaitCpus(ArrayRecord, tag=24):
    """Answered once the job that asks has its CPUs back."""


class Overview(ArrayRecord, tag=30):
    """All that `top` and the web page show, at a cost that does not grow with the jobs."""


class ListTimelineEvents(ArrayRecord, tag=31):
    """One page of the events that a timeline is drawn from."""

    after: Id
    recent: bool  # it skips to the last page


class ListProcesses(ArrayRecord, tag=32):
    job: Id


class ListGroups(ArrayRecord, tag=33):
    """One page, oldest first."""

    after: tuple[Id, str] = (0, "")  # the `next` of the page before
    name: str | None = None  # only this one


class ListColumns(ArrayRecord, tag=34):
    """The names of these jobs' params, and of their results."""

    selection: Selection


class Yield(ArrayRecord, tag=35):
    """From the job of a stream. The answer is its reader's `Pull`, or None without a reader."""

    index: Id  # of the piece
    data: bytes | None  # None asks for an answer once the reader has room
    ends_value: bool = True


class ListRows(ArrayRecord, tag=36):
    """One page of jobs, each with what it asked for and, if it failed, the end of its stderr."""

    selection: Selection
    after: Id = 0  # the `next` of the page before


class ListChanged(ArrayRecord, tag=37):
    """Which jobs have had events, and how many of a group or of all are now in each state."""

    group: str | None
    after: Id | None  # an event, or None for the last


class ListFetched(ArrayRecord, tag=40):
    """One page of the `Fetched` of these jobs, as far as they have ended."""

    selection: Selection
    after: Id = 0  # the `next` of the page before


Query = (
    Status | ListJobs | ShowJob | AwaitJobs | SignalJobs | RetryJobs | ForgetJobs | ListEvents
    | ReadOutput | ListNodes | EnsureAgent | Down | Explain | Drain | ListHousekeeping
    | KillHousekeeping | Audit | AddPilot | ListPilots | AwaitPilots | ReadPilotLog
    | ListWorkers | Resize | AwaitCpus
    | Overview | ListTimelineEvents | ListProcesses | ListGroups | ListColumns | Yield
    | ListFetched | ListRows | ListChanged
)  # fmt: skip
# A controller that died may have acted on these, so they are not put to the next one.
NEVER_RESENT = (SignalJobs, RetryJobs, AddPilot)


class Request(ArrayRecord, tag=7):
    id: int
    query: Query


class StopPilot(ArrayRecord, tag=8):
    stop_mode: PilotStopMode
    pilot: Id


class Prepare(ArrayRecord, tag=20):
    """Calls with this context are likely to follow."""

    context: Context


class Subscribe(ArrayRecord, tag=21):
    after: Id  # the last event that it has


class Lend(ArrayRecord, tag=22):
    """From a job that submits jobs: whether it is waiting for them."""

    lending: bool


class NestedFileChunk(ArrayRecord, tag=23):
    """To and from such a job, whose node need not share the controller's files."""

    name: FileName
    offset: Id
    data: bytes


class Received(ArrayRecord, tag=28):
    """Between the controller and such a job: so many bytes are no longer on their way."""

    size: Id


class RestartWorkers(ArrayRecord, tag=81):
    """Those of this client's pool."""


class Supply(ArrayRecord, tag=82):
    """Answers `NeedValues`, for one of its jobs."""

    job: Id
    of: Id
    values: JobValues


class Pull(ArrayRecord, tag=83):
    """A stream's reader answers the piece with this index, and again when it has made room."""

    job: Id
    index: Id
    wanted: Id | None  # the index of the next piece; None closes the stream
    has_room: bool


MAX_NESTED_BYTES = 256 << 20
# With this much on its way to or from such a job, the sender waits for `Received`.
NESTED_WINDOW_BYTES = 2 << 20

FromClient = (
    Hello | UseContext | Prepare | Subscribe | Lend | NestedFileChunk | Submit | Stop
    | StopPilot | Quit | RestartWorkers | Watch | Request | Answered | Received | Supply | Pull
)  # fmt: skip


class HelloAccepted(ArrayRecord, tag=13):
    last_job: int


class Accepted(ArrayRecord, tag=10):
    """The ids of the client's next submits, in order. They are in the journal."""

    jobs: list[int]
    found: tuple[int, ...] = ()  # those among them that were there already, under their keys


class Refused(ArrayRecord, tag=14):
    """The client's next so many submits are no jobs."""

    count: int
    why: str
    lacks_file: bool = False


class Changed(ArrayRecord, tag=11):
    job: int
    state: State
    pids: tuple[int, ...] = ()  # those that make it stuck
    attempts: int = 0
    node: str | None = None
    count: Count = 1

    def of_job(self, job: int) -> "Changed":
        """For one job of a range."""
        return Changed(job, self.state, self.pids, self.attempts, self.node)


class Response(ArrayRecord, tag=15):
    id: int
    value: Any
    error: str = ""


class Stalled(ArrayRecord, tag=16):
    """A private pool has jobs that nothing can run until somebody acts. Empty once that is over."""

    why: str  # completes "a job ..."
    for_good: bool = False


class PilotsChanged(ArrayRecord, tag=18):
    views: list[dict[str, Any]]


class Progressed(ArrayRecord, tag=24):
    job: int
    value: bytes


class EventBatch(ArrayRecord, tag=25):
    events: list[dict[str, Any]]


class ShuttingDown(ArrayRecord, tag=17):
    """The controller is ending as it was asked to."""

    unfinished: str = ""  # what may still be running


class Unrunnable(ArrayRecord, tag=26):
    """No node or pilot that a private pool has can ever run this job, or others of its need."""

    job: int
    name: str
    why: str  # completes "it ..."


class KeyTaken(ArrayRecord, tag=27):
    """Comes before `Accepted`, for a submit whose key finds a job with other bytes in its task."""

    position: int  # among the submits that are not yet answered
    job: int
    name: str
    is_labelled: bool  # the name is its user's choice, and not its function's
    task: Task


class NeedValues(ArrayRecord, tag=29):
    """These arguments of the job have ended. With no journal, only the client still has them."""

    job: int
    of: list[int]


class Yielded(ArrayRecord, tag=30):
    job: int
    piece: Yield


class WaitsForActors(ArrayRecord, tag=31):
    """The job cannot start while the actors live. It is said again for as long as that lasts."""

    job: int
    name: str
    why: str  # completes "it ..."; empty if that is nothing to warn of


class Heartbeat(ArrayRecord, tag=40):
    """To a client on another machine."""


class Fetched(ArrayRecord, tag=41):
    """Comes before the job's end: what it fetched waits for a client on this host."""

    job: int
    archive: File
    host: str
    cwd: bytes


ToClient = (
    HelloAccepted | Accepted | Refused | Changed | Final | Response | Stalled | ShuttingDown
    | PilotsChanged | Progressed | EventBatch | Relayed | NestedFileChunk | Unrunnable
    | KeyTaken | Received | NeedValues | Yielded | WaitsForActors | Heartbeat | Fetched
)  # fmt: skip
