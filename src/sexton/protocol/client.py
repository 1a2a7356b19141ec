"""What clients and the controller say to each other."""

from typing import Any

from sexton.model.jobs import (
    Context,
    Data,
    FileName,
    Id,
    Options,
    Outcome,
    Reason,
    State,
    Stream,
    Task,
)
from sexton.model.nodes import Setup
from sexton.model.pilots import PilotVerb, Request
from sexton.protocol.agent import Relayed, Verb


class Hello(Data, tag=5):
    """A client numbers its submits, so that one which it sends again is recognized."""

    owner: Id
    serial: Id = 0  # of the next submit
    since: Id | None = None  # on a new connection: no job up to this id is a submit that follows


class Use(Data, tag=1):
    """The submits that follow on this connection have this context."""

    context: Context


class Submit(Data, tag=2):
    task: Task
    options: Options
    name: str = ""


class Stop(Data, tag=3):
    verb: Verb
    jobs: list[Id] | None = None  # None means all that this client submitted


class Quit(Data, tag=4):
    """Ends a private pool, and whatever still runs in it."""

    force: bool


class Watch(Data, tag=6):
    """Asks for the state of these jobs, now and as it changes."""

    jobs: list[Id]
    own: bool = False


class Selection(Data):
    ranges: list[tuple[Id, Id]] | None = None  # with both ends; None means all
    states: list[State] | None = None
    lenient: bool = False  # an id that names no job is no error


class Status(Data, tag=1):
    pass


class ListJobs(Data, tag=2):
    """One page, and where the next begins."""

    selection: Selection
    after: Id = 0
    in_full: bool = False


class ShowJob(Data, tag=3):
    job: Id


class AwaitJobs(Data, tag=4):
    """Answered once they are final."""

    selection: Selection
    verb: Verb | None = None  # what to do to them first
    patient: bool = False  # it waits for those that are stuck too


class SignalJobs(Data, tag=5):
    selection: Selection
    signal: int


class RetryJobs(Data, tag=6):
    selection: Selection


class ForgetJobs(Data, tag=7):
    selection: Selection


class ListEvents(Data, tag=8):
    job: Id | None
    after: Id
    wait: bool  # until there is one


class ReadOutput(Data, tag=9):
    job: Id
    stream: Stream
    offset: Id
    attempt: int  # the number of the one that the offset is in


class ListNodes(Data, tag=10):
    pass


class Complete(Data, tag=11):
    """Starts the local agent if it is missing. Answered once it is ready."""

    setup: Setup | None = None


class Down(Data, tag=12):
    timeout_s: float


class Explain(Data, tag=13):
    """Why no node could run such a job, if so."""

    options: Options
    python: str | None


class Drain(Data, tag=14):
    node: str
    reason: str | None  # None undrains


class ListHousekeeping(Data, tag=15):
    pass


class KillHousekeeping(Data, tag=16):
    job: Id | None
    node: str | None


class Audit(Data, tag=17):
    fix: bool


class AddPilot(Data, tag=18):
    request: Request


class ListPilots(Data, tag=19):
    pass


class AwaitPilots(Data, tag=20):
    """Stops them, and is answered once they are final."""

    verb: PilotVerb
    pilots: list[Id] | None


class ReadPilotLog(Data, tag=21):
    pilot: Id


class ListWorkers(Data, tag=22):
    pass


class Resize(Data, tag=23):
    node: str | None  # None is the one on the controller's machine
    cpus: Id


class AwaitCpus(Data, tag=24):
    """Answered once the job that asks has its CPUs back."""


class Overview(Data, tag=30):
    """All that `top` and the web page show, at a cost that does not grow with the jobs."""


class ListMoments(Data, tag=31):
    """One page of the events that a timeline is drawn from."""

    after: Id
    recent: bool  # it skips to the last page


class ListProcesses(Data, tag=32):
    job: Id


Question = (
    Status | ListJobs | ShowJob | AwaitJobs | SignalJobs | RetryJobs | ForgetJobs | ListEvents
    | ReadOutput | ListNodes | Complete | Down | Explain | Drain | ListHousekeeping
    | KillHousekeeping | Audit | AddPilot | ListPilots | AwaitPilots | ReadPilotLog
    | ListWorkers | Resize | AwaitCpus
    | Overview | ListMoments | ListProcesses
)  # fmt: skip
# A controller that died may have acted on these, so they are not put to the next one.
ONCE = (SignalJobs, RetryJobs, AddPilot)


class Ask(Data, tag=7):
    id: int
    question: Question


class StopPilot(Data, tag=8):
    verb: PilotVerb
    pilot: Id


class Prepare(Data, tag=20):
    """Calls with this context are likely to follow."""

    context: Context


class Subscribe(Data, tag=21):
    after: Id  # the last event that it has


class Lend(Data, tag=22):
    """From a job that submits jobs: whether it is waiting for them."""

    lending: bool


class FilePiece(Data, tag=23):
    """To and from such a job, whose node need not share the controller's files."""

    name: FileName
    offset: Id
    data: bytes


class RestartWorkers(Data, tag=81):
    """Those of this client's pool."""


LARGEST_NESTED = 256 << 20

FromClient = (
    Hello
    | Use
    | Prepare
    | Subscribe
    | Lend
    | FilePiece
    | Submit
    | Stop
    | StopPilot
    | Quit
    | RestartWorkers
    | Watch
    | Ask
)


class Greeted(Data, tag=13):
    last_job: int


class Accepted(Data, tag=10):
    """The ids of the client's next submits, in order. They are in the journal."""

    jobs: list[int]
    found: tuple[int, ...] = ()  # those among them that were there already, under their keys


class Refused(Data, tag=14):
    """The client's next so many submits are no jobs."""

    count: int
    why: str


class Changed(Data, tag=11):
    job: int
    state: State
    pids: tuple[int, ...] = ()  # those that make it stuck


class Final(Data, tag=12):
    job: int
    state: State
    reason: Reason | None
    attempts: int
    outcome: Outcome
    node: str | None = None


class Answer(Data, tag=15):
    id: int
    value: Any
    error: str = ""


class Stalled(Data, tag=16):
    """A private pool has jobs that nothing can run until somebody acts. Empty once that is over."""

    why: str  # completes "a job ..."
    for_good: bool = False


class PilotsChanged(Data, tag=18):
    views: list[dict[str, Any]]


class Progressed(Data, tag=24):
    job: int
    value: bytes


class Happened(Data, tag=25):
    events: list[dict[str, Any]]


class Farewell(Data, tag=17):
    """The controller is ending as it was asked to."""

    unsettled: str = ""  # what may still be running


class Unrunnable(Data, tag=26):
    """No node or pilot that a private pool has can ever run this job, or others of its need."""

    job: int
    name: str
    why: str  # completes "it ..."


class KeyTaken(Data, tag=27):
    """Comes before `Accepted`, for a submit whose key finds a job with other bytes in its task."""

    position: int  # among the submits that are not yet answered
    job: int
    name: str
    is_labelled: bool  # the name is its user's choice, and not its function's
    task: Task


ToClient = (
    Greeted
    | Accepted
    | Refused
    | Changed
    | Final
    | Answer
    | Stalled
    | Farewell
    | PilotsChanged
    | Progressed
    | Happened
    | Relayed
    | FilePiece
    | Unrunnable
    | KeyTaken
)
