"""All that the controller knows. It holds live jobs only.

A lane is a line of attempts that one node runs one after another. Only the first of them holds a
grant; each of the others gets its own when the one before it is released. That is how short jobs
are queued ahead at a node while its use never passes its total.

A job on several nodes has a gang: one attempt for each rank, each alone in its lane.
"""

from collections import Counter, deque
from typing import Any

from msgspec import Struct, field

from sexton.core.events import Effect
from sexton.model.jobs import Context, Options, Outcome, Reason, State, Task
from sexton.model.nodes import Offer
from sexton.model.pilots import Pilot
from sexton.model.records import Entry, Need, Phase, Presence
from sexton.protocol.client import Final

# Jobs that can follow each other in a lane: the context's id, the kind of task, the need, the
# environment, and whether they may be rerun.
Shape = tuple[int, type, Need, tuple[tuple[bytes, bytes], ...], bool]


class Stock(Struct, eq=False):
    """An amount of each resource."""

    cpus: int
    devices: list[int]  # of each GPU
    counts: dict[str, int]


class Node(Struct, eq=False):
    name: str
    offer: Offer
    total: Stock
    free: Stock
    local: bool = False
    lease_s: float | None = None
    presence: Presence = "away"
    note: str = ""  # why it is leaving, has left or is lost
    leaving: bool = False
    drain: str | None = None
    heard_at: float = 0.0  # on the world's `awake` clock
    opened_at: float = 0.0  # of the last connection on which it joined
    ends_at: float | None = None
    attempts: "dict[int, Attempt]" = {}
    stuck: dict[int, tuple[int, ...]] = {}
    # Attempts, with their jobs, that were given up with the node and may yet live there.
    written_off: dict[int, int] = {}
    resized: Offer | None = None  # it becomes the total once what is held fits into it
    open: bool = False  # it takes new attempts
    owing: bool = False  # a job waits to get its CPUs back, so no other gets any
    grants: int = 0  # since this controller started


class Lane(Struct, eq=False):
    id: int
    node: Node
    shape: Shape | None  # None: nothing may be queued behind what it has
    attempts: "deque[Attempt]" = field(default_factory=deque)
    exited: int = 0  # so many of the first are over, and only their reports are yet to come


class Job(Struct, eq=False, gc=False):
    id: int
    owner: int
    serial: int
    name: str
    context: Context
    task: Task
    options: Options
    need: Need
    private: bool
    order: int = 0  # its place among all queued jobs; see `queues`
    state: State = "queued"
    attempt: int | None = None
    attempts: int = 0  # those that began
    failures: int = 0
    losses: int = 0
    waits: int = 0  # for so many other jobs


class Gang(Struct, eq=False):
    id: int  # that of rank 0, by which the events know them all
    ranks: "list[Attempt]" = []
    release_at: float | None = None  # until then, clean nodes are held for the rest


class Attempt(Struct, eq=False, gc=False):
    id: int
    job_id: int
    job: Job | None  # None once the job has no more to learn from it
    lane: Lane
    need: Need
    granted: bool = False
    began: bool = False
    phase: Phase = "running"
    devices: tuple[int, ...] = ()
    withdrawn: bool = False
    stopped_by: Reason | None = None  # its owner's `cancel` or `kill`, which rules out a rerun
    stopping: bool = False
    cause: Reason | None = None  # the first wins; None is the job's own end
    killed: bool = False
    signals: int = 0
    gang: Gang | None = None
    outcome: Outcome | None = None  # kept until the last rank has one too
    culprit: bool = False  # the first of its gang to fail
    lending: bool = False  # it waits for its children
    lent: int = 0  # CPUs, which are meanwhile no part of its need
    exited: bool = False  # it is counted in its lane's `exited`


class Bucket(Struct, eq=False):
    """The queued jobs that have one need."""

    need: Need
    orders: list[int] = []  # a heap; those of jobs that ended meanwhile are skipped
    listed: int | None = None  # the order under which it is in the world's heap
    blocked: int | None = None  # the order of its first job, once that was found not to fit
    elders: int = 0  # the last attempt from before that moment
    checked: int = -1  # the epoch in which some node was found able to run it


class Owner(Struct, eq=False):
    turn: int = 0  # of its newest job
    live: int = 0


class Scaler(Struct):
    """What an automatic request has learnt since this controller started."""

    total: Stock | None = None  # of one of its nodes
    idle: dict[int, tuple[int, float]] = {}  # for each pilot, its grants, and since when
    not_before: float = 0.0
    words: str = ""  # on the last failure


class Unsaved(Struct):
    """What has changed since the last commit."""

    entries: list[Entry] = []
    new_jobs: list[Job] = []
    requeued: dict[int, Job] = {}
    finals: list[Final] = []
    attempts: dict[int, Attempt] = {}
    nodes: dict[str, Node] = {}
    pilots: dict[int, Pilot] = {}


class World(Struct):
    release_after_s: float = 0.0
    jobs: dict[int, Job] = {}
    counts: Counter[State] = field(default_factory=Counter)
    keys: dict[str, int] = {}
    dependants: dict[int, list[int]] = {}
    attempts: dict[int, Attempt] = {}
    nodes: dict[str, Node] = {}
    owners: dict[int, Owner] = {}
    turn: int = 0  # of the job that was placed last
    buckets: dict[Need, Bucket] = {}
    heads: list[tuple[int, int, Bucket]] = []  # a heap of buckets, by their first jobs
    listings: int = 0  # breaks ties in that heap
    parked: dict[Bucket, None] = {}  # no open node could run these even if it were empty
    epoch: int = 0  # rises whenever a node opens or closes
    roomy: dict[str, Node] = {}  # open nodes with CPUs free
    hungry: dict[Shape, dict[Lane, None]] = {}  # lanes that may have room, in turn
    emptied: dict[Lane, None] = {}  # lanes whose attempts have all exited
    pace_s: dict[Shape, float] = {}  # how long such jobs have lately taken
    holding: dict[int, Gang] = {}  # gangs whose clean nodes wait for the rest
    broods: dict[int, set[int]] = {}  # the live jobs that each attempt has submitted
    orphans: list[int] = []  # jobs whose parents have just ended
    lenders: dict[int, Attempt] = {}  # whose loans are yet to be made or called in
    pilots: dict[int, Pilot] = {}
    live_pilots: dict[int, Pilot] = {}
    scalers: dict[int, Scaler] = {}
    ended_children: list[Pilot] = []  # that their automatic requests have yet to hear of
    comings_and_goings: int = 0  # rises with any news of a node
    last_job: int = 0
    last_attempt: int = 0
    now: float = 0.0
    ticked_at: float = 0.0
    awake_s: float = 0.0  # as of that tick, leaving out time in which the controller was frozen
    unsaved: Unsaved = field(default_factory=Unsaved)
    effects: list[Effect] = []  # of the event at hand

    def tell(self, kind: str, attempt: Attempt, detail: dict[str, Any] | None = None) -> None:
        """Adds to the story of an attempt, and has its record saved."""
        known_as = attempt.gang.id if attempt.gang else attempt.id
        node = attempt.lane.node.name
        self.unsaved.entries.append(Entry(kind, attempt.job_id, known_as, node, detail))
        self.unsaved.attempts[attempt.id] = attempt

    def tell_of_node(self, kind: str, node: Node, detail: dict[str, Any] | None = None) -> None:
        self.unsaved.entries.append(Entry(kind, None, None, node.name, detail))
        self.unsaved.nodes[node.name] = node
        self.comings_and_goings += 1

    def ranks(self, job: Job) -> list[Attempt]:
        """The job's attempts that have not finished."""
        if job.attempt is None:
            return []
        first = self.attempts[job.attempt]
        return [each for each in first.gang.ranks if not each.outcome] if first.gang else [first]
