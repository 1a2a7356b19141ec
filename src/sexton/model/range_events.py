"""One entry may stand for the events of a range of jobs. They are made from it when they are read.

Its `job` and `attempt` are those of the first. Each of its jobs has one event of its type, unless
that is `RAN`.
"""

from collections.abc import Iterator
from typing import Any

from sexton.model.jobs import Outcome
from sexton.model.records import EventRecord

# The calls ran one after another, and each is `done`. The grant of the first and the release of
# the last are entries of their own.
RAN = "ran"
_LIFE = ("grant", "start", "finish", "done", "release")
_RELEASE = {"final": True}


def ran(job: int, attempt: int, node: str, outcome: Outcome, grant: dict[str, Any]) -> EventRecord:
    assert outcome.walls_s
    detail = {
        "grant": grant,
        "wall_times": outcome.walls_s,
        "cpu_share": outcome.cpu_share,
        "peak_memory": outcome.peak_bytes,
    }
    return EventRecord(RAN, job, attempt, node, detail, len(outcome.walls_s))


def size(entry: EventRecord) -> int:
    """How many events it stands for."""
    return len(_LIFE) * entry.count - 2 if entry.type == RAN else entry.count


def places_of(entry: EventRecord, job: int) -> range:
    """Which of its events are about this job."""
    index = job - entry.job if entry.job else -1
    if not 0 <= index < entry.count:
        return range(0)
    if entry.type != RAN:
        return range(index, index + 1)
    return range(max(0, len(_LIFE) * index - 1), min(size(entry), len(_LIFE) * (index + 1) - 1))


def event_at(entry: EventRecord, place: int) -> EventRecord:
    if entry.count == 1:
        return entry
    assert entry.job
    kind, index, detail = entry.type, place, entry.detail
    if kind == RAN:
        assert detail
        index, step = divmod(place + 1, len(_LIFE))
        if (kind := _LIFE[step]) == "done":
            return EventRecord(kind, entry.job + index)
        if kind == "finish":
            wall_s = detail["wall_times"][index]
            cpu_s, peak = wall_s * detail["cpu_share"], detail["peak_memory"]
            detail = {"wall_time": wall_s, "cpu_time": cpu_s, "peak_memory": peak}
        else:
            detail = detail["grant"] if kind == "grant" else _RELEASE if kind == "release" else None
    attempt = entry.attempt and entry.attempt + index
    return EventRecord(kind, entry.job + index, attempt, entry.node, detail)


def expand(entry: EventRecord) -> Iterator[EventRecord]:
    return (event_at(entry, place) for place in range(size(entry)))
