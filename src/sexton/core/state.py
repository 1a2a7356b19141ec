"""All that the core knows. It holds live jobs only, and the groups that have some.

A lane is a queue of attempts that one node runs one after another. Only the first of them holds a
grant; each of the others gets its own when the one before it is released. That is how short jobs
are queued ahead at a node while its use never passes its total.

A warm worker and an actor each have a reserved lane, whose attempts all run in that one process.

A job on several nodes has a gang: one attempt for each rank, each alone in its lane.

A job or an attempt with a `count` above 1 is a range of calls; see `call_ranges`.
"""

from bisect import bisect
from collections import Counter, OrderedDict, deque

from msgspec import Struct, field

from sexton.core.events import Effect, ToAgentEffect
from sexton.model import range_events
from sexton.model.groups import GateRecord, GroupRecord, Positions
from sexton.model.jobs import FINAL, Context, Final, Options, Outcome, Reason, State
from sexton.model.nodes import NodeInfo
from sexton.model.pilots import PilotRecord
from sexton.model.records import (
    Adoption,
    Detail,
    DrainedBy,
    EarlierOutput,
    EventRecord,
    JobRecord,
    Phase,
    Presence,
    RangeRecord,
    Replacement,
)
from sexton.model.resources import Requirements, Resources
from sexton.model.tasks import JobValues, Task
from sexton.protocol.agent import Instruction

# Jobs that can follow each other in a lane: the context's id, the kind of task, the need, the
# environment, and whether they may be rerun.
LaneKey = tuple[int, type, Requirements, tuple[tuple[bytes, bytes], ...], bool]


class NodeState(Struct, eq=False):
    name: str
    info: NodeInfo
    total: Resources
    free: Resources
    local: bool = False
    lease_s: float | None = None
    presence: Presence = "away"
    note: str = ""  # why it is leaving, has left or is lost
    leaving: bool = False
    shortage: str = ""  # the limit that keeps it from starting jobs; other nodes are tried first
    drain: str | None = None  # the reason
    drained_by: DrainedBy | None = None
    heard_at: float = 0.0  # counted as the cluster's `awake_s` is
    opened_at: float = 0.0  # of the last connection on which it joined
    ends_at: float | None = None  # it starts no job after this, for its time limit
    grace_s: float = 0.0  # that a job which starts before then is sure to get
    attempts: "dict[int, Attempt]" = {}
    stuck: dict[int, tuple[int, ...]] = {}
    # Attempts, with their jobs, that were given up with the node, but may still run there.
    presumed_lost: dict[int, int] = {}
    resized: NodeInfo | None = None  # it becomes the total once what is held fits into it
    open: bool = False  # it takes new attempts
    owes_cpus: bool = False  # a job waits to get its CPUs back, so no other gets any
    grants: int = 0  # since this controller started

    @property
    def is_present(self) -> bool:
        """It has neither left nor been lost, though it may be out of touch."""
        return self.presence in ("connected", "away")

    def has_time(self, need: Requirements, now: float) -> bool:
        return self.ends_at is None or now + need.lasts_s(self.grace_s) < self.ends_at


class Lane(Struct, eq=False):
    id: int
    node: NodeState
    lane_key: LaneKey | None  # None: nothing may be queued behind what it has
    attempts: "deque[Attempt]" = field(default_factory=deque)
    extra: int = 0  # how many more attempts its ranges stand for
    exited: int = 0  # this many of the first have ended, but their reports are yet to come
    is_reserved: bool = False
    is_paused: bool = False  # a warm one takes no more until an attempt has finished
    opened_at: float = 0.0
    start_s: float | None = None  # how long its warm worker took to start
    idle_at: float | None = None  # since when that worker has had no call


class ActorState(Struct, eq=False):
    """It lasts as long as the actor's job is live, or has calls."""

    id: int
    calls: dict[int, list[int]] = {}  # for each caller, a heap of those that no node has
    serving: "Attempt | None" = None
    lane: Lane | None = None  # of its calls


class Gate(Struct, eq=False):
    """Where jobs wait for the first inputs of a group."""

    record: GateRecord
    live: int = 0  # of those inputs
    waiters: "list[tuple[Waiter, bool]]" = []  # and whether each needs the inputs `done`


class GroupState(Struct, eq=False):
    record: GroupRecord  # its `ended` and `gates` are filled in as it is saved
    counts: dict[State, int]  # of its inputs, each by its latest job
    live: int = 0
    placed: int = 0  # jobs that a node has been given
    held: list[int] = []  # a heap of the sort keys of jobs that `max_running` keeps back
    gates: dict[int, Gate] = {}  # by size
    # Since it was last idle: when a job was first placed, how many have run, and when one last did.
    busy_at: float | None = None
    runs: int = 0
    ran_at: float = 0.0


class RangeState(Struct, eq=False):
    record: RangeRecord
    group: GroupState
    need: Requirements
    waits: int = 0
    state: State = "queued"  # of all its jobs that are not yet made


class JobState(Struct, eq=False, gc=False):
    id: int
    owner: int
    serial: int
    name: str
    context: Context
    task: Task
    options: Options
    need: Requirements
    private: bool
    group: GroupState | None = None
    position: int = 0
    params: bytes = b""
    origin: int = 0  # only of a retry
    submitted_at: float = 0.0  # only of a range's job
    sort_key: int = 0  # its place among all queued jobs; see `queues`
    state: State = "queued"
    attempt: int | None = None
    attempts: int = 0  # those that began
    failures: int = 0
    losses: int = 0
    memory_steps: int = 0
    timeout_steps: int = 0
    waits: int = 0  # for so many jobs, gates and values
    values: dict[int, JobValues] | None = None  # of the jobs among its arguments; () until known
    near: tuple[int, str] | None = None  # the size of the largest of those, and its node
    count: int = 1


Waiter = JobState | RangeState


class Gang(Struct, eq=False):
    id: int  # that of rank 0, by which the events know them all
    ranks: "list[Attempt]" = []
    release_at: float | None = None  # until then, clean nodes are held for the rest


class Attempt(Struct, eq=False, gc=False):
    id: int
    job_id: int
    job: JobState | None  # None once the job has no more to learn from it
    lane: Lane
    need: Requirements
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
    decides: bool = False  # its end is what stops the rest of its gang
    lending: bool = False  # it waits for its children
    lent: int = 0  # CPUs, which are meanwhile no part of its need
    exited: bool = False  # it is counted in its lane's `exited`
    is_warm: bool = False  # its job has ended, and its worker lives on
    count: int = 1

    @property
    def shown_id(self) -> int:
        """Events and users know all the ranks of a gang by the first one's id."""
        return self.gang.id if self.gang else self.id


class Bucket(Struct, eq=False):
    """The queued jobs that have one need."""

    need: Requirements
    sort_keys: list[int] = []  # a heap; those of jobs that ended meanwhile are skipped
    heap_key: int | None = None  # under which it is in `bucket_heap`
    blocked_key: int | None = None  # the sort key of its first job, once that was found not to fit
    last_older_attempt: int = 0  # the newest attempt at that moment
    blocked_at: float = 0.0
    met_in_epoch: int = -1  # when some node was last found able to run it


class OwnerState(Struct, eq=False):
    turn: int = 0  # of its newest job
    live: int = 0


class AutoscaleState(Struct):
    """What an automatic request has learnt since this controller started."""

    total: Resources | None = None  # of one of its nodes
    idle: dict[int, tuple[int, float]] = {}  # for each pilot, its grants, and since when
    not_before: float = 0.0
    last_failure: str = ""


class Unsaved(Struct):
    """What has changed since the last commit."""

    entries: list[EventRecord] = []
    new_jobs: list[JobState] = []
    requeued: dict[int, JobState] = {}
    finals: list[Final] = []
    attempts: dict[int, Attempt] = {}
    nodes: dict[str, NodeState] = {}
    pilots: dict[int, PilotRecord] = {}
    groups: dict[GroupState, None] = {}
    positions: list[Positions] = []
    ranges: dict[int, RangeState] = {}
    replacements: dict[int, Replacement] = {}
    adoptions: list[Adoption] = []
    outputs: list[EarlierOutput] = []
    extra_events: int = 0  # how many more the entries of ranges stand for
    call_ranges: list[JobRecord] = []
    range_parts: dict[int, JobState] = {}

    @property
    def event_count(self) -> int:
        return len(self.entries) + self.extra_events


class ClusterState(Struct):
    release_after_s: float = 0.0
    shared: dict[str, int] = {}  # the totals of the resources that belong to no node
    shared_held: Counter[str] = field(default_factory=Counter)
    shared_holders: dict[int, Attempt] = {}
    jobs: dict[int, JobState] = {}
    counts: Counter[State] = field(default_factory=Counter)  # also of jobs that are not yet made
    call_ranges: list[int] = []  # the ids of those among `jobs`, in order
    keys: dict[str, int] = {}
    output_paths: dict[bytes, int] = {}
    dependants: dict[int, list[tuple[Waiter, bool]]] = {}  # and whether each needs the job `done`
    groups: dict[str, GroupState] = {}
    due_gates: list[tuple[GroupState, Gate]] = []  # their inputs may all have ended
    failing_groups: dict[GroupState, None] = {}  # they have just reached their `max_fails`
    holding_groups: dict[GroupState, None] = {}  # they have jobs `held`
    ranges: dict[int, RangeState] = {}  # by their first ids
    last_made: dict[int, RangeState] = {}  # by the job that makes way for the next of its range
    due_ranges: dict[RangeState, None] = {}  # they have no such job
    ending_ranges: dict[RangeState, None] = {}
    attempts: dict[int, Attempt] = {}
    nodes: dict[str, NodeState] = {}
    owners: dict[int, OwnerState] = {}
    turn: int = 0  # of the job that was placed last
    buckets: dict[Requirements, Bucket] = {}
    bucket_heap: list[tuple[int, int, Bucket]] = []  # a heap of buckets, by their first jobs
    heap_pushes: int = 0  # breaks ties in that heap
    unschedulable: dict[Bucket, None] = {}  # buckets that no open node could run, even if empty
    epoch: int = 0  # rises whenever a node opens or closes
    # Open nodes with CPUs free. A plain dict is slow to find its first once many have been taken.
    with_free_cpus: OrderedDict[str, NodeState] = field(default_factory=OrderedDict)
    refillable: dict[LaneKey, dict[Lane, None]] = {}  # lanes that may have room, oldest first
    exited_lanes: dict[Lane, None] = {}  # lanes whose attempts have all exited
    duration_s: dict[LaneKey, float] = {}  # how long such jobs have lately taken
    recent_work: dict[LaneKey, tuple[float, float]] = {}  # the time of the last few, and how many
    warm_lanes: dict[LaneKey, dict[Lane, None]] = {}  # that take calls
    yields_at: float | None = None  # when a warm worker may have to make way for a blocked job
    actors: dict[int, ActorState] = {}
    due_actors: dict[ActorState, None] = {}  # they may have calls to place
    ended_actors: dict[ActorState, None] = {}  # they may have calls to fail
    actor_ends: dict[int, Outcome] = {}  # what the calls of the last actors to end fail with
    lacking: dict[int, set[int]] = {}  # by job, the arguments whose values it waits to be given
    argument_jobs: Counter[int] = field(default_factory=Counter)  # of live jobs
    argument_files: Counter[str] = field(default_factory=Counter)  # of those
    held_gangs: dict[int, Gang] = {}  # gangs whose clean nodes wait for the rest
    children: dict[int, set[int]] = {}  # the live jobs that each attempt has submitted
    orphans: list[int] = []  # jobs whose parents have just ended
    lenders: dict[int, Attempt] = {}  # whose CPUs are yet to be lent or taken back
    pilots: dict[int, PilotRecord] = {}
    live_pilots: dict[int, PilotRecord] = {}
    autoscalers: dict[int, AutoscaleState] = {}
    ended_children: list[PilotRecord] = []  # that their automatic requests have yet to hear of
    node_changes: int = 0  # rises with any news of a node
    last_job: int = 0
    last_attempt: int = 0
    now: float = 0.0
    shortest_lease_s: float | None = None  # of those that run; each tick finds it anew
    returns: int = 0  # nodes that have first come back to this controller since the last tick
    ticked_at: float = 0.0
    awake_s: float = 0.0  # as of that tick, leaving out time in which the controller was frozen
    unsaved: Unsaved = field(default_factory=Unsaved)
    effects: list[Effect] = []  # of the event at hand

    def send(self, node: NodeState, message: Instruction, context: Context | None = None) -> None:
        self.effects.append(ToAgentEffect(node.name, message, context))

    def log(self, event: EventRecord) -> None:
        self.unsaved.entries.append(event)
        if event.count > 1:
            self.unsaved.extra_events += range_events.size(event) - 1

    def record_event(self, kind: str, attempt: Attempt, detail: Detail = None) -> None:
        """Also has the attempt's record saved."""
        node, shown_id = attempt.lane.node.name, attempt.gang.id if attempt.gang else attempt.id
        self.log(EventRecord(kind, attempt.job_id, shown_id, node, detail, attempt.count))
        self.unsaved.attempts[attempt.id] = attempt

    def record_grant(self, kind: str, attempt: Attempt, detail: Detail) -> None:
        """The grant of a range is that of its first call or, once they have run, of its last."""
        at = attempt.count - 1 if attempt.began else 0
        where = attempt.job_id + at, attempt.shown_id + at, attempt.lane.node.name
        self.unsaved.entries.append(EventRecord(kind, *where, detail))
        self.unsaved.attempts[attempt.id] = attempt

    def record_node_event(self, kind: str, node: NodeState, detail: Detail = None) -> None:
        self.log(EventRecord(kind, None, None, node.name, detail))
        self.unsaved.nodes[node.name] = node
        self.node_changes += 1

    @property
    def live(self) -> int:
        return sum(count for state, count in self.counts.items() if state not in FINAL)

    def range_of(self, job_id: int) -> RangeState | None:
        """For a job that is live, but not yet made."""
        for each in self.ranges.values():
            record = each.record
            if 0 <= job_id - record.pattern.id < record.numbers.count:
                return each if any(a <= job_id <= b for a, b in record.spans()) else None
        return None

    def holding(self, job_id: int) -> JobState | None:
        """The job, or the range of calls that it is in."""
        if (job := self.jobs.get(job_id)) or not (at := bisect(self.call_ranges, job_id)):
            return job
        job = self.jobs[self.call_ranges[at - 1]]
        return job if job_id < job.id + job.count else None

    def is_live(self, job_id: int) -> bool:
        return bool(self.holding(job_id) or (self.ranges and self.range_of(job_id)))

    def stuck_pids(self, job: JobState) -> tuple[int, ...]:
        ranks = self.ranks(job)
        return tuple(pid for each in ranks for pid in each.lane.node.stuck.get(each.id, ()))

    def ranks(self, job: JobState) -> list[Attempt]:
        """The job's attempts that have not finished."""
        if job.attempt is None:
            return []
        first = self.attempts[job.attempt]
        return [each for each in first.gang.ranks if not each.outcome] if first.gang else [first]
