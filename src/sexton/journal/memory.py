"""What a controller remembers when it keeps no journal: as good as nothing.

The journal extends this, so the rest of the controller is the same with and without one.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from sexton.core.state import ClusterState
from sexton.model.jobs import Final, State
from sexton.model.records import EventRecord, JobRecord

PAGE = 1000


class JournalError(Exception):
    """Its text is for the user."""


class Row(NamedTuple):
    id: int
    name: str
    final: Final | None


class History:
    durable = False

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster
        self.ended: Counter[State] = Counter()
        self.last_job = 0
        self.last_event = 0
        self.short_of_room = False
        self._not_done: set[int] = set()

    def commit(self) -> None:
        """Records the world's unsaved changes, or raises JournalError and records none."""
        self.last_job = self._cluster.last_job
        self.last_event += len(self._cluster.unsaved.entries)
        for final in self._cluster.unsaved.finals:
            self.ended[final.state] += 1
            if final.state != "done":
                self._not_done.add(final.job)

    def renew_reserve(self) -> None:
        """Sees whether there is room again."""

    def outcomes(self, ids: Collection[int]) -> dict[int, bool]:
        """For each of these that is final, whether it is `done`."""
        known = (each for each in ids if 0 < each <= self.last_job)
        return {
            each: each not in self._not_done for each in known if each not in self._cluster.jobs
        }

    def done_with_key(self, key: str) -> int | None:
        return None

    def submitted(self, owner: int, serial: int, since: int) -> dict[int, int]:
        """The ids of an owner's submits, by their serials from this one on."""
        return {}

    def finals(self, ids: Collection[int]) -> dict[int, Final]:
        return {}

    def pages(self, first: int, last: int, states: list[State] | None) -> Iterator[list[Row]]:
        """The jobs with ids in this range. Live ones come if any live state is asked for."""
        ids = [each for each in self._cluster.jobs if first <= each <= last]
        for start in range(0, len(ids), PAGE):
            jobs = filter(None, map(self._cluster.jobs.get, ids[start : start + PAGE]))
            yield [Row(job.id, job.name, None) for job in jobs]

    def job(self, job_id: int) -> JobRecord | None:
        return None

    def events(self, job: int | None, after: int) -> list[tuple[int, float, EventRecord]]:
        return []

    def facts(self, job_id: int) -> dict[str, Any]:
        """What only the record knows of a job."""
        return {}

    def close(self) -> None:
        pass
