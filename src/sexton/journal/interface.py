"""What the controller asks of a journal, whether that is a database or only memory.

A method's default is the answer of a journal that does not keep such things.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, Protocol

from sexton.model.groups import GroupRecord
from sexton.model.jobs import Final, Outcome, State
from sexton.model.records import Changes, EventRecord, GroupChanges, JobRecord

PAGE = 1000  # the most rows that one query returns


class JournalError(Exception):
    """Its text is for the user."""


class JobRow(NamedTuple):
    id: int
    name: str
    final: Final | None
    group: str | None = None
    position: int = 0
    params: bytes = b""
    origin: int = 0  # only of a retry
    retried_as: int | None = None


class Filter(NamedTuple):
    states: list[State] | None = None  # live jobs come if any live state is among them
    group: str | None = None
    # Only each input's latest job comes, and its origin takes the place of its id.
    by_input: bool = False


class History(Protocol):
    """The queries. They see what has been committed, and any of them may raise JournalError."""

    ended: Counter[State]  # without the jobs that were retried
    last_job: int
    last_event: int

    def are_done(self, ids: Collection[int]) -> dict[int, bool]:
        """For each of these jobs that is final, whether it is `done`."""

    def finals(self, ids: Collection[int]) -> dict[int, Final]:
        return {}

    def retried(self, ids: Collection[int]) -> dict[int, int]:
        """For each of these jobs that was retried, the id of the new job."""
        return {}

    def done_with_key(self, key: str) -> int | None:
        return None

    def failed_with_key(self, key: str) -> JobRow | None:
        """The last that ended in another way than `done`, unless it was retried."""
        return None

    def origins(self, first: int, last: int) -> list[int]:
        """Of the retries with ids in this range."""
        return []

    def replaced_by(self, row: JobRow) -> list[JobRow]:
        """The earlier jobs of its input."""
        return []

    def earlier_output(self, job_id: int, number: int) -> Outcome | None:
        return None

    def group(self, name: str) -> GroupRecord | None: ...

    def groups(self, after: tuple[int, str], limit: int) -> list[GroupRecord]:
        """By their first origins and their names. With a negative limit, the last ones."""

    def origin_at(self, group: str, position: int) -> int | None: ...

    def count_ended(self, group: GroupRecord, size: int) -> Counter[State] | None:
        """Of its first `size` inputs. It reads each of their rows."""
        return None

    def count_not_done(self, group: GroupRecord, size: int) -> int:
        counts = self.count_ended(group, size) or Counter()
        return counts["failed"] + counts["cancelled"]

    def submitted(self, owner: int, serial: int, since: int) -> dict[int, int]:
        """The ids above `since` of an owner's submits, by their serials from this one on."""
        return {}

    def page(self, first: int, last: int, wanted: Filter) -> tuple[list[JobRow], int]:
        """The first jobs with ids in this range, and up to which id it has looked."""

    def job(self, job_id: int) -> JobRecord | None:
        return None

    def why_missing(self, job_id: int) -> str:
        """For a job that once existed."""

    def events(self, job: int | None, after: int) -> list[tuple[int, float, EventRecord]]:
        return []

    def began(self) -> float | None:
        """The time of its first event."""
        return None

    def jobs_with_events(self, after: int, last: int) -> list[int]:
        return []

    def event_times(self, job_id: int) -> dict[str, float]:
        """When the job last had an event of each type."""
        return {}

    def timeline_events(self, after: int, last: int, limit: int, newest: bool) -> list[Any]:
        """The first or the newest of the events that name a node, in order, as tuples."""

    def grant_events(self, after: int, last: int, job: int | None = None) -> list[Any]:
        """Grants and releases as tuples, for the audit."""
        return []


class Journal(History, Protocol):
    is_disk_full: bool

    def commit(
        self,
        last_job: int,
        events: int,
        finals: list[Final],
        groups: GroupChanges | None,
        changes: Callable[[], Changes],
    ) -> None:
        """Records all of a batch, or raises JournalError and records none of it.

        `changes` is called only by a journal that stores them, as making them takes time.
        """

    def renew_reserve(self) -> None:
        """Brings `is_disk_full` up to date."""
        return

    def check_keeps_jobs(self) -> None:
        """Raises JournalError unless jobs stay in it after their end."""
        return

    def forget(self, rows: list[JobRow], groups: GroupChanges) -> None:
        """A group that is left with no job goes too."""
        return

    def has_file(self, name: str) -> bool:
        """Whether some job still needs this value."""
        return False

    def shrink(self) -> Iterator[None]:
        """Gives back the disk space of what was forgotten, a step at a time."""
        return iter(())
