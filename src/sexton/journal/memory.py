"""The journal of a pool with no state directory. Of a job that has ended, it keeps one bit."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Protocol

from sexton.journal.interface import PAGE, JobRow, Journal, JournalError
from sexton.model.jobs import Final, State
from sexton.model.records import Changes


class _Named(Protocol):
    name: str


class MemoryJournal(Journal):
    def __init__(self, live_jobs: Mapping[int, _Named]) -> None:
        self._live_jobs = live_jobs
        self._not_done: set[int] = set()
        self.ended = Counter()
        self.last_job = self.last_event = 0
        self.is_disk_full = False

    def commit(
        self, last_job: int, events: int, finals: list[Final], changes: Callable[[], Changes]
    ) -> None:
        self.last_job = last_job
        self.last_event += events
        for final in finals:
            self.ended[final.state] += 1
            if final.state != "done":
                self._not_done.add(final.job)

    def are_done(self, ids: Collection[int]) -> dict[int, bool]:
        known = (each for each in ids if 0 < each <= self.last_job)
        return {each: each not in self._not_done for each in known if each not in self._live_jobs}

    def pages(self, first: int, last: int, states: list[State] | None) -> Iterator[list[JobRow]]:
        live = self._live_jobs
        ids = [each for each in live if first <= each <= last]
        for at in range(0, len(ids), PAGE):
            yield [JobRow(n, live[n].name, None) for n in ids[at : at + PAGE] if n in live]

    def why_missing(self, job_id: int) -> str:
        return f"job {job_id} has ended, and only a pool with a state directory keeps it"

    def check_keeps_jobs(self) -> None:
        raise JournalError("this pool has no state directory")

    def timeline_events(self, after: int, last: int, limit: int, newest: bool) -> list[Any]:
        raise JournalError("only a pool with a state directory keeps a timeline")
