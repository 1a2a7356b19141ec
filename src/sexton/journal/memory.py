"""The journal of a pool with no state directory. Of a job that has ended, it keeps one bit."""

from bisect import bisect
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

from sexton.journal.interface import PAGE, Filter, JobRow, Journal, JournalError
from sexton.model.groups import GroupRecord, Positions
from sexton.model.jobs import Final, Options
from sexton.model.records import Changes, GroupChanges

# Every `map` makes a group, so only those that changed last are kept.
MAX_GROUPS = 10_000


class _LiveJob(Protocol):
    name: str
    options: Options
    position: int
    params: bytes


class MemoryJournal(Journal):
    def __init__(self, first_ids: Iterable[int], find: Callable[[int], _LiveJob | None]) -> None:
        """Both are of the live jobs. Of a range, `first_ids` has only the first."""
        self._first_ids, self._find = first_ids, find
        self._not_done: set[int] = set()
        self._groups: dict[str, tuple[GroupRecord, list[Positions]]] = {}
        self.ended = Counter()
        self.last_job = self.last_event = 0
        self.is_disk_full = False

    def commit(
        self,
        last_job: int,
        events: int,
        finals: list[Final],
        groups: GroupChanges | None,
        changes: Callable[[], Changes],
    ) -> None:
        self.last_job = last_job
        self.last_event += events
        for final in finals:
            self.ended[final.state] += final.count
            if final.state != "done":
                self._not_done.update(range(final.job, final.job + final.count))
        if groups:
            self._keep(groups)

    def _keep(self, changes: GroupChanges) -> None:
        for record, _ in changes.groups:
            self._groups[record.name] = record, self._groups.pop(record.name, (record, []))[1]
        for each in changes.positions:
            self._groups[each.group][1].append(each)
        while len(self._groups) > MAX_GROUPS:
            del self._groups[next(iter(self._groups))]

    def group(self, name: str) -> GroupRecord | None:
        return self._groups[name][0] if name in self._groups else None

    def groups(self, after: tuple[int, str], limit: int) -> list[GroupRecord]:
        keyed = {(each.first_origin, each.name): each for each, _ in self._groups.values()}
        found = [keyed[key] for key in sorted(keyed) if key > after]
        return found[:limit] if limit > 0 else found[limit:]

    def origin_at(self, group: str, position: int) -> int | None:
        known = self._groups[group][1] if group in self._groups else []
        at = bisect(known, position, key=lambda each: each.position)
        return known[at - 1].origin + position - known[at - 1].position if at else None

    def count_not_done(self, group: GroupRecord, size: int) -> int:
        return sum(self.origin_at(group.name, at) in self._not_done for at in range(1, size + 1))

    def are_done(self, ids: Collection[int]) -> dict[int, bool]:
        known = (each for each in ids if 0 < each <= self.last_job)
        return {each: each not in self._not_done for each in known if not self._find(each)}

    def page(self, first: int, last: int, wanted: Filter) -> tuple[list[JobRow], int]:
        if not self._find(first):
            first = min((each for each in self._first_ids if each >= first), default=last)
        last = min(last, first + PAGE - 1)
        found = ((each, job) for each in range(first, last + 1) if (job := self._find(each)))
        return [
            JobRow(each, job.name, None, job.options.group, job.position, job.params)
            for each, job in found
            if wanted.group in (None, job.options.group)
        ], last

    def why_missing(self, job_id: int) -> str:
        return f"job {job_id} has ended, and only a pool with a state directory keeps it"

    def check_keeps_jobs(self) -> None:
        raise JournalError("this pool has no state directory")

    def timeline_events(self, after: int, last: int, limit: int, newest: bool) -> list[Any]:
        raise JournalError("only a pool with a state directory keeps a timeline")
