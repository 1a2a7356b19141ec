"""What goes into the core, and what comes out."""

from msgspec import Struct

from sexton.model.jobs import Context, Final, Outcome
from sexton.model.pilots import AllocationStatus, PilotSpec, PilotStopMode
from sexton.model.records import EventRecord, Snapshot
from sexton.protocol import agent as ap
from sexton.protocol.agent import Exited, Join, Report, Returned, StopMode
from sexton.protocol.client import Changed, Submit


class Submitted(Struct):
    """The jobs get the next ids, in order."""

    owner: int
    serial: int  # of the first
    context: Context
    submits: list[Submit]
    private: bool = False
    failed_dependencies: frozenset[int] = frozenset()  # of those named in `after`


class StopRequested(Struct):
    stop_mode: StopMode
    jobs: list[int]


class OwnerDied(Struct):
    """Their pool died. A result that a node still holds counts, but nothing runs again."""

    jobs: list[int]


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


Event = (
    Submitted | StopRequested | OwnerDied | SignalRequested | NodeJoined | NodeHeard | NodeAway
    | NodeLeaving | NodeGone | DrainRequested | HousekeepingKilled | Tick | Place | Snapshot
    | EndedAfterLoss | EventLogged | NodeRecounted | AttemptReclaimed | Report | Returned
    | PilotAdded | PilotSubmitted | PilotRefused | PilotPolled | PilotStopRequested | Scale
    | LendRequested | NodeResized | NodeShort | Exited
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


class DisconnectEffect(Struct, gc=False):
    """The node was presumed lost, so it must join anew."""

    node: str


Effect = ToAgentEffect | ToClientEffect | DiscardEffect | DisconnectEffect
