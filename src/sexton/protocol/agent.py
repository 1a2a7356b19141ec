"""What the controller and its agents say to each other.

Every order and report names an attempt, so it is safe to repeat, and a stale one cannot touch a
newer attempt of the same job. On several nodes, each rank is an attempt with an id of its own.
"""

from typing import Literal

from sexton.model.jobs import Context, Data, FileName, Id, Options, Outcome, Reason, Stream, Task
from sexton.model.nodes import Agent, Offer

# To withdraw is to cancel only if the job has not begun.
Verb = Literal["withdraw", "cancel", "kill"]


class Define(Data, tag=20):
    """Lets later assignments name a context by its id."""

    context: Context
    forget_others: bool


class Assign(Data, tag=21):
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


class StopAttempt(Data, tag=22):
    attempt: int
    verb: Verb


class SignalAttempt(Data, tag=23):
    """The one order that is never repeated."""

    attempt: int
    signal: int


class StopHousekeeping(Data, tag=24):
    attempt: int


class Acknowledge(Data, tag=25):
    """The ends of these attempts are in the journal, so their node may forget them."""

    attempts: list[int]


class Welcome(Data, tag=26):
    lease_s: float | None  # None on the controller's own machine


class Refuse(Data, tag=27):
    why: str
    holder: Agent | None = None  # it has the name until its lease ends, unless it is proven dead
    for_now: bool = False


class Leave(Data, tag=28):
    verb: Literal["drain", "cancel", "kill"]


class Started(Data, tag=30):
    """Left out for an attempt that is over before the agent gets to say so."""

    attempt: Id


class Stopping(Data, tag=31):
    attempt: Id
    cause: Reason | None  # None: the main process ended by itself, and its leftovers are swept


class Stuck(Data, tag=32):
    attempt: Id
    pids: tuple[int, ...]


class Finished(Data, tag=33):
    """The only proof of death: every process of the attempt is gone."""

    attempt: Id
    outcome: Outcome
    housekeeping: bool = False  # `Cleaned` follows


class Returned(Data, tag=34):
    """These attempts never began, and never will."""

    attempts: list[Id]


class Signalled(Data, tag=35):
    attempt: Id
    signal: int
    pids: tuple[int, ...]
    index: int = 0  # among the attempt's, so that a repeat is known


class Cleaned(Data, tag=36):
    attempt: Id
    error: str = ""


# What an agent keeps, and says again on each connection, until the attempt is acknowledged.
Report = Started | Stopping | Stuck | Signalled | Finished | Cleaned


class Join(Data, tag=40):
    offer: Offer
    holds: list[Id]  # every attempt that it was given and that has not been acknowledged
    leaving: bool = False
    replaces: str | None = None  # the spool of an agent that it has proven dead
    left_s: float | None = None  # until it stops, for its allocation's time limit


class Leaving(Data, tag=41):
    why: str


class Left(Data, tag=42):
    """Its last word."""

    orderly: bool = True


class Ping(Data, tag=43):
    """The controller sends it back."""

    sent_at: float


class Read(Data, tag=50):
    """Either side fetches the other's files, a piece at a time."""

    name: FileName
    offset: Id


class Piece(Data, tag=51):
    name: FileName
    offset: Id
    data: bytes
    error: str = ""


class Peek(Data, tag=52):
    """Asks for what a running attempt has written."""

    question: int
    attempt: int
    stream: Stream
    offset: int


class Census(Data, tag=53):
    """Asks which attempts the node holds, and what else it finds in the process table."""

    question: int


class Peeked(Data, tag=54):
    question: int
    data: bytes


class Stray(Data):
    """A process with the agent's mark that belongs to nothing that the agent runs."""

    pid: int
    start: int
    job: Id | None  # from its environment


class Counted(Data, tag=55):
    question: int
    holds: list[Id]
    strays: list[Stray]


class Exterminate(Data, tag=56):
    """Kills processes that a census found, and that belong to no attempt."""

    processes: list[tuple[int, int]]


class Warm(Data, tag=57):
    """Workers will soon be needed for this."""

    context: Context


class Retire(Data, tag=58):
    """This pool's client has left, so its idle workers may end."""

    pool: int
    busy_too: bool = False  # it has not left, and wants each worker replaced after its call


class SetCpus(Data, tag=59):
    cpus: int


class Resized(Data, tag=60):
    cpus: Id


class AskWorkers(Data, tag=61):
    question: int


class Workers(Data, tag=62):
    question: int
    workers: list[tuple[int, int | None, str, int | None, bool]]  # id, pid, state, job, external


class Progress(Data, tag=63):
    attempt: Id
    value: bytes


class Tunnel(Data, tag=64):
    """Bytes between the controller and a job that submits jobs. None ends the connection."""

    id: Id
    attempt: Id
    data: bytes


class AskTree(Data, tag=70):
    question: int
    attempt: int


class Member(Data):
    """One process of a running attempt."""

    pid: int
    parent: int
    status: str
    cpu_s: float
    resident_bytes: int
    command: str


class Tree(Data, tag=71):
    question: int
    members: list[Member]  # the first of them, parents before their children
    count: int


class Relayed(Data, tag=80):
    """From a worker to the client of its pool, which gets it as it is. It is not journalled."""

    pool: int
    kind: Literal["stdout", "stderr", "record", "register", "unregister"]
    data: bytes  # output, a pickled log record, or the name of a SharedMemory
    job: int = 0
    number: int = 0  # of the attempt
    offset: int = 0  # in its output


class Exited(Data, tag=72):
    """Its processes are gone, but `Finished` is delayed. The next job of its lane may start."""

    attempt: Id


Aside = Peek | Census | Exterminate | Warm | Retire | SetCpus | AskWorkers | AskTree
Order = Assign | StopAttempt | SignalAttempt | StopHousekeeping | Leave
ToAgent = Order | Aside | Define | Acknowledge | Welcome | Refuse | Ping | Read | Piece | Tunnel
FromAgent = (
    Report | Returned | Join | Leaving | Left | Ping | Read | Piece | Peeked | Counted | Resized
    | Workers | Progress | Tunnel | Tree | Exited | Relayed
)  # fmt: skip
