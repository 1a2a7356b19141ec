"""What the journal stores of the core's state. Later releases must go on reading all of it."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct

from sexton.model.jobs import ArrayRecord, Context, Final, Options, Outcome, Reason
from sexton.model.nodes import NodeInfo
from sexton.model.pilots import PilotRecord
from sexton.model.resources import Requirements
from sexton.model.tasks import Task

# running ─► housekeeping ─► clean ─► released. Only the last has let go of its grant.
Phase = Literal["running", "housekeeping", "clean", "released"]
DrainedBy = Literal["user", "prolog", "housekeeping"]
Detail = dict[str, Any] | None  # of an event
Presence = Literal["connected", "away", "lost", "left"]


class JobSpec(ArrayRecord):
    """What never changes of a job."""

    task: Task
    options: Options
    private: bool = False  # it ends with the pool that submitted it


class AttemptCounts(ArrayRecord):
    """A live job's attempts that are over."""

    attempts: int = 0
    failures: int = 0
    losses: int = 0


class JobRecord(ArrayRecord):
    id: int
    owner: int
    serial: int
    name: str
    context: Context
    spec: JobSpec
    counts: AttemptCounts | None = None


class AttemptRecord(ArrayRecord):
    id: int
    job: int
    node: str
    lane: int
    need: Requirements
    began: bool = False
    phase: Phase = "running"
    devices: tuple[int, ...] = ()
    withdrawn: bool = False
    stopped_by: Reason | None = None
    stopping: bool = False
    cause: Reason | None = None
    killed: bool = False
    signals: int = 0
    pids: tuple[int, ...] = ()
    gang: int | None = None
    outcome: Outcome | None = None
    failed_first: bool = False
    lending: bool = False
    lent: int = 0


class NodeRecord(ArrayRecord):
    info: NodeInfo
    local: bool
    lease_s: float | None
    presence: Presence
    note: str
    drain: str | None
    presumed_lost: dict[int, int]
    drained_by: DrainedBy | None = None


class EventRecord(ArrayRecord):
    """One line of `sexton events`."""

    type: str
    job: int | None = None
    attempt: int | None = None
    node: str | None = None
    detail: Detail = None


class Snapshot(Struct):
    """All that is live in a journal. It is the core's first event."""

    last_job: int
    last_attempt: int
    nodes: list[NodeRecord]
    jobs: Iterable[JobRecord]
    attempts: list[AttemptRecord]
    pilots: list[PilotRecord]


class Changes(ArrayRecord):
    """What one commit writes."""

    last_job: int
    last_attempt: int
    entries: list[EventRecord]
    jobs: list[JobRecord]
    attempt_counts: list[tuple[int, AttemptCounts]]
    finals: list[Final]
    attempts: list[AttemptRecord]
    attempts_over: list[int]
    nodes: list[NodeRecord]
    nodes_over: list[str]
    pilots: list[PilotRecord]
    pilots_over: list[int]
