"""What the journal stores of the core's state. Later releases must go on reading all of it."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, structs

from sexton.model.groups import GroupRecord, Numbers, Positions, Span
from sexton.model.jobs import ArrayRecord, Context, Final, Options, Outcome, Reason, State
from sexton.model.nodes import NodeInfo
from sexton.model.pilots import PilotRecord
from sexton.model.resources import Requirements
from sexton.model.tasks import CallRange, Task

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
    submitted_at: float = 0.0  # for a job of a range, whose `submit` event may come much later


class AttemptCounts(ArrayRecord):
    """A live job's attempts that are over."""

    attempts: int = 0
    failures: int = 0
    losses: int = 0
    memory_steps: int = 0  # up its ladder
    timeout_steps: int = 0


class JobRecord(ArrayRecord):
    id: int
    owner: int
    serial: int
    name: str
    context: Context
    spec: JobSpec
    counts: AttemptCounts | None = None
    position: int = 0
    params: bytes = b""
    origin: int = 0  # only of a retry

    def part(self, start: int, stop: int) -> "JobRecord":
        """Of a range of calls."""
        task = self.spec.task
        assert type(task) is CallRange
        return structs.replace(
            self,
            id=self.id + start,
            serial=self.serial + start * task.serial_step,
            spec=structs.replace(self.spec, task=task.part(start, stop)),
            position=self.position and self.position + start,
            params=task.params_at(start),
        )


class RangePart(ArrayRecord):
    """Some of the calls of a range, which go on together. A single one is an ordinary job."""

    id: int
    count: int
    group: str | None
    position: int


class RangeRecord(ArrayRecord):
    """Jobs that differ only in a number. Each gets a record of its own when its turn is near."""

    pattern: JobRecord  # with the id and the position of the first
    numbers: Numbers
    unmade: list[Span]
    # Those that will never run, and the outcome that each is to get.
    ending: list[tuple[int, int, Outcome]] = []  # noqa: RUF012 (msgspec copies it)

    def spans(self) -> list[Span]:
        """Of both kinds, in order."""
        return sorted([*self.unmade, *((first, last) for first, last, _ in self.ending)])

    def size(self) -> int:
        return sum(last - first + 1 for first, last in self.spans())


class Replacement(ArrayRecord):
    """A job that has ended gives up its input's row to a retry."""

    job: int
    state: State
    retry: int


class Adoption(ArrayRecord):
    """A job in no group was found under its key, and becomes an input of this one."""

    job: int
    group: str
    position: int
    params: bytes


class EarlierOutput(ArrayRecord):
    """Of an attempt that was not its job's last."""

    job: int
    number: int
    outcome: Outcome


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
    decides: bool = False
    lending: bool = False
    lent: int = 0
    count: int = 1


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
    """One line of `sexton events`, or with a `count` several; see `range_events`."""

    type: str
    job: int | None = None
    attempt: int | None = None
    node: str | None = None
    detail: Detail = None
    count: int = 1


class Snapshot(Struct):
    """All that is live in a journal. It is the core's first event."""

    last_job: int
    last_attempt: int
    nodes: list[NodeRecord]
    jobs: Iterable[JobRecord]
    attempts: list[AttemptRecord]
    pilots: list[PilotRecord]
    groups: list[GroupRecord] = []
    ranges: list[RangeRecord] = []


class GroupChanges(ArrayRecord):
    """The part of a commit that even a journal in memory keeps."""

    groups: list[tuple[GroupRecord, bool]]  # and whether it has live jobs
    positions: list[Positions]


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
    ranges: list[RangeRecord]
    ranges_over: list[int]
    replacements: list[Replacement]
    adoptions: list[Adoption]
    outputs: list[EarlierOutput]
    call_ranges: list[JobRecord]  # as they were submitted
    range_parts: list[RangePart]
