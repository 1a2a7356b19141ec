"""What goes into the core, and what comes out."""

from msgspec import Struct

from sexton.model.groups import GroupRecord, Span
from sexton.model.jobs import Context, Final, Outcome, State
from sexton.model.pilots import AllocationStatus, PilotSpec, PilotStopMode
from sexton.model.records import EventRecord, Snapshot
from sexton.model.tasks import JobValues
from sexton.protocol import agent as ap
from sexton.protocol.agent import Exited, Join, Report, Returned, StopMode
from sexton.protocol.client import Changed, Submit


class Replaced(Struct):
    """The job that has ended, and whose input a submit runs again."""

    job: int
    state: State
    origin: int
    group: GroupRecord | None
    position: int
    keeps_position: bool


class Submitted(Struct):
    """The jobs get the next ids, in order."""

    owner: int
    serial: int  # of the first
    context: Context
    submits: list[Submit]
    private: bool = False
    failed_dependencies: frozenset[int] = frozenset()  # of those named in `after`
    # All the groups that they name, and for the gates that they need, the inputs not `done`.
    groups: dict[str, GroupRecord] = {}
    not_done: dict[tuple[str, int], int] = {}
    replaced: dict[int, Replaced] = {}
    time: float = 0.0  # since the epoch


class FoundForGroup(Struct):
    """A key has found an input's job, which is not in the group that the input was given to."""

    group: GroupRecord
    job: int
    origin: int
    params: bytes
    adopts: bool  # the job is `done` and in no group, so it joins this one


class GroupRecounted(Struct):
    """An audit has counted some of its states anew."""

    group: GroupRecord
    counts: dict[State, int]
    placed: int | None = None


class EndRanges(Struct):
    """Ends some of the jobs that are not yet made and will never run. It is due while any are."""


class StopRequested(Struct):
    stop_mode: StopMode
    jobs: list[int]
    unmade: list[Span] = []
    calls: list[Span] = []  # in ranges


class Isolate(Struct):
    """News of these attempts of the node has come, so no range may reach beyond them."""

    node: str
    spans: list[Span]


class RangeReported(Struct):
    """The report is about several attempts, which have been isolated."""

    node: str
    report: ap.Finished | ap.Cleaned


class OwnerDied(Struct):
    """Their pool died. A result that a node still holds counts, but nothing runs again."""

    jobs: list[int]  # of a range of calls, the first


class SignalRequested(Struct):
    job: int
    signal: int


class NodeJoined(Struct):
    join: Join
    lease_s: float | None  # None for an agent on this machine
    opened_at: float = 0.0  # when its connection was accepted


class NodeHeard(Struct):
    name: str


class NodeAway(Struct):
    """Its connection closed. What it runs is in doubt until it is back or its lease ends."""

    name: str


class NodeLeaving(Struct):
    name: str
    why: str
    is_time_up: bool = False


class NodeGone(Struct):
    """Its agent has ended. Its attempts wait for the next one, unless they are presumed lost."""

    name: str
    orderly: bool
    why: str = ""
    presume_lost: bool = False


class EndedAfterLoss(Struct):
    """An attempt that was presumed lost has ended on its node too."""

    name: str
    attempt: int


class DrainRequested(Struct):
    name: str
    reason: str | None


class HousekeepingKilled(Struct):
    attempt: int


class EventLogged(Struct):
    """Adds a line to `sexton events`, and changes nothing."""

    entry: EventRecord


class NodeRecounted(Struct):
    """What the node has free is worked out anew from its attempts."""

    name: str


class SharedRecounted(Struct):
    """What is held of the shared resources is worked out anew from the attempts."""


class AttemptReclaimed(Struct):
    """Its node is known to have nothing of this attempt."""

    attempt: int


class PilotAdded(Struct):
    request: PilotSpec
    owner: int | None


class PilotSubmitted(Struct):
    pilot: int
    address: tuple[str, int]


class PilotRefused(Struct):
    pilot: int
    why: str
    temporary: bool = False  # the engine has no allocation for it, and is to be asked again


class PilotPolled(Struct):
    pilot: int
    polled: AllocationStatus


class PilotStopRequested(Struct):
    stop_mode: PilotStopMode
    pilots: list[int]


class Scale(Struct):
    """Automatic requests look at the queue. It is due now and then while there are any."""


class LendRequested(Struct):
    attempt: int
    lending: bool


class NodeResized(Struct):
    name: str
    cpus: int


class NodeShort(Struct):
    name: str
    why: str  # empty once the shortage has passed


class Tick(Struct):
    """Time has passed. It is due every `tick_s`."""


class Place(Struct):
    """Hands out whatever is free. It follows each batch of other events."""


class Supplied(Struct):
    """The values of a job that had ended, for a live one that has it among its arguments."""

    job: int
    of: int
    values: JobValues
    node: str | None = None


Event = (
    Submitted | StopRequested | OwnerDied | SignalRequested | NodeJoined | NodeHeard | NodeAway
    | NodeLeaving | NodeGone | DrainRequested | HousekeepingKilled | Tick | Place | Snapshot
    | EndedAfterLoss | EventLogged | NodeRecounted | AttemptReclaimed | Report | Returned
    | PilotAdded | PilotSubmitted | PilotRefused | PilotPolled | PilotStopRequested | Scale
    | LendRequested | NodeResized | NodeShort | Exited | FoundForGroup | EndRanges
    | GroupRecounted | Supplied | ap.NotServing | SharedRecounted | Isolate | RangeReported
)  # fmt: skip


class ToAgentEffect(Struct, gc=False):
    node: str
    message: ap.Instruction
    context: Context | None = None  # the one that an assignment names


class ToClientEffect(Struct, gc=False):
    owner: int
    message: Changed | Final


class DiscardEffect(Struct, gc=False):
    """Nobody will read this outcome's files."""

    outcome: Outcome


class ReleaseEffect(Struct, gc=False):
    """Its job's client will not read this outcome's files. A journal may keep them."""

    outcome: Outcome


class DisconnectEffect(Struct, gc=False):
    """The node was presumed lost, so it must join anew."""

    node: str


class ValuesNeededEffect(Struct, gc=False):
    """Asks for a `Supplied` for each of these jobs."""

    job: int
    of: list[int]


Effect = (
    ToAgentEffect | ToClientEffect | DiscardEffect | ReleaseEffect | DisconnectEffect
    | ValuesNeededEffect
)  # fmt: skip
