"""What the journal stores of the core's state. Later releases must go on reading all of it."""

from typing import Any, Literal

from msgspec import Struct

from sexton.model.jobs import Context, Data, Options, Outcome, Reason, Task
from sexton.model.nodes import Offer
from sexton.model.pilots import Pilot
from sexton.protocol.client import Final

# running ─► housekeeping ─► clean ─► released. Only the last has let go of its grant.
Phase = Literal["running", "housekeeping", "clean", "released"]
Presence = Literal["connected", "away", "lost", "left"]


class Need(Struct, array_like=True, omit_defaults=True, gc=False, frozen=True, cache_hash=True):
    """All of a job's options that decide where it can run."""

    cpus: int
    gpus: int = 0
    counts: tuple[tuple[str, int], ...] = ()
    node: str | None = None
    nodes: int = 1
    python: str | None = None
    time_s: float | None = None


class Spec(Data):
    """What never changes of a job."""

    task: Task
    options: Options
    private: bool = False  # it ends with the pool that submitted it


class Tally(Data):
    """A live job's attempts that are over."""

    attempts: int = 0
    failures: int = 0
    losses: int = 0


class JobRecord(Data):
    id: int
    owner: int
    serial: int
    name: str
    context: Context
    spec: Spec
    tally: Tally | None = None


class AttemptRecord(Data):
    id: int
    job: int
    node: str
    lane: int
    need: Need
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
    culprit: bool = False
    lending: bool = False
    lent: int = 0


class NodeRecord(Data):
    offer: Offer
    local: bool
    lease_s: float | None
    presence: Presence
    note: str
    drain: str | None
    written_off: dict[int, int]


class Entry(Data):
    """One line of the story that `sexton events` tells."""

    type: str
    job: int | None = None
    attempt: int | None = None
    node: str | None = None
    detail: dict[str, Any] | None = None


class Changes(Data):
    """What one commit writes."""

    last_job: int
    last_attempt: int
    entries: list[Entry]
    jobs: list[JobRecord]
    tallies: list[tuple[int, Tally]]
    finals: list[Final]
    attempts: list[AttemptRecord]
    attempts_over: list[int]
    nodes: list[NodeRecord]
    nodes_over: list[str]
    pilots: list[Pilot]
    pilots_over: list[int]
