"""The journal's ranges of calls, which queries see as the jobs that they stand for.

A range is stored once, as it was submitted. Each of its jobs is then either in a **part**, a row
for consecutive jobs that are live or have ended alike, or in an ordinary row of `jobs`.

Everything here may raise what `schema.user_error` takes.
"""

import sqlite3
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from msgspec.msgpack import Decoder

from sexton.journal import schema
from sexton.journal.interface import PAGE, JobRow
from sexton.model.jobs import MAX_RANGE, Context, Final, State
from sexton.model.records import JobRecord, JobSpec, RangePart
from sexton.model.tasks import CallRange, inputs

_SPEC = Decoder(JobSpec)
_FINAL = Decoder(Final)
_CACHED = 4
_OVERLAPPING = f"id BETWEEN ? - {MAX_RANGE} AND ? AND id + count > ?"


class StoredPart(NamedTuple):
    id: int
    size: int
    state: State | None

    @property
    def ids(self) -> range:
        return range(self.id, self.id + self.size)


class CallRangeTable:
    def __init__(self, db: sqlite3.Connection, context: Callable[[int], Context]) -> None:
        self._db = db
        self._context = context
        # Neither ever changes, and no id is used twice.
        self._range = lru_cache(_CACHED)(self._read_range)
        self._final = lru_cache(_CACHED)(self._read_final)

    def _read_range(self, first: int) -> JobRecord:
        query = "SELECT owner, serial, name, context, position, spec FROM call_ranges WHERE id = ?"
        if not (row := self._db.execute(query, (first,)).fetchone()):
            raise schema.Damaged("a range of calls is missing")
        owner, serial, name, context, position, spec = row
        spec = schema.decode(spec, _SPEC)
        return JobRecord(first, owner, serial, name, self._context(context), spec, None, position)

    def _read_final(self, part: StoredPart) -> Final:
        query = "SELECT record FROM range_parts WHERE id = ?"
        final: Final = schema.decode(self._db.execute(query, (part.id,)).fetchone()[0], _FINAL)
        return final

    def _range_of(self, job: int) -> JobRecord:
        query = "SELECT max(id) FROM call_ranges WHERE id <= ?"
        return self._range(self._db.execute(query, (job,)).fetchone()[0] or 0)

    def parts(self, first: int, last: int, test: str = "1", *values: str) -> Iterator[StoredPart]:
        """Those that have a job from `first` to `last`, in order."""
        query = f"SELECT id, count, state FROM range_parts WHERE {_OVERLAPPING} AND {test}"
        rows = self._db.execute(f"{query} ORDER BY id", (first, last, first, *values))
        return map(StoredPart._make, rows)

    def _parts_of(self, ids: Collection[int]) -> Iterator[tuple[int, StoredPart]]:
        part = None
        for job in sorted(ids):
            if part is None or job >= part.id + part.size:
                part = next(self.parts(job, job), None)
            if part:
                yield job, part

    def first_from(self, job: int) -> int:
        """The first job from this one on that is in a part, or 0."""
        part = next(self.parts(job, 2**62), None)
        return max(job, part.id) if part else 0

    def live(self) -> list[JobRecord]:
        rows = self._db.execute("SELECT id, count FROM range_parts WHERE state IS NULL ORDER BY id")
        return [self._record(first, count) for first, count in rows.fetchall()]

    def _record(self, first: int, count: int) -> JobRecord:
        whole = self._range_of(first)
        return whole.part(first - whole.id, first - whole.id + count)

    def job(self, job: int) -> JobRecord | None:
        return self._record(job, 1) if any(self.parts(job, job)) else None

    def names(self, ids: Collection[int]) -> dict[int, str]:
        found = list(self._parts_of(ids))
        names = {part: self._range_of(part.id).name for part in {part for _, part in found}}
        return {job: names[part] for job, part in found}

    def are_done(self, ids: Collection[int]) -> dict[int, bool]:
        return {job: part.state == "done" for job, part in self._parts_of(ids) if part.state}

    def finals(self, ids: Collection[int]) -> dict[int, Final]:
        found = self._parts_of(ids)
        return {job: self._final(part).of_job(job) for job, part in found if part.state}

    def page(self, first: int, last: int, test: str, *values: str) -> list[JobRow]:
        """The first `PAGE` of these jobs, among the parts that pass the test."""
        rows: list[JobRow] = []
        for part in self.parts(first, last, test, *values):
            whole, final = self._range_of(part.id), self._final(part) if part.state else None
            task, group = whole.spec.task, whole.spec.options.group
            assert type(task) is CallRange
            ids = range(max(first, part.id), min(last + 1, part.id + part.size))
            for job in ids[: PAGE - len(rows)]:
                position = whole.position and whole.position + job - whole.id
                about = group, position, task.params_at(job - whole.id)
                rows.append(JobRow(job, whole.name, final and final.of_job(job), *about))
            if len(rows) == PAGE:
                break
        return rows

    def count_ended(self, group: str, first: int, last: int, size: int) -> dict[State, int]:
        """Of the group's first `size` inputs, whose ids are from `first` to `last`."""
        query = """SELECT state, sum(min(count, ?1 + 1 - position)) FROM range_parts
            WHERE id BETWEEN ?2 AND ?3 AND group_name = ?4 AND position <= ?1 AND state NOTNULL
            GROUP BY state"""
        return dict(self._db.execute(query, (size, first, last, group)))

    def submitted(self, owner: int, serial: int, since: int) -> dict[int, int]:
        query = f"""SELECT id, serial, 1 + (count - 1) * serial_step FROM call_ranges
            WHERE id > ? - {MAX_RANGE} AND owner = ?"""
        return {
            first_serial + at: first + at
            for first, first_serial, serials in self._db.execute(query, (since, owner))
            for at in range(max(0, serial - first_serial), serials)
            if first + at > since
        }

    def contexts(self) -> set[int]:
        return {key for (key,) in self._db.execute("SELECT DISTINCT context FROM call_ranges")}

    def add(self, record: JobRecord) -> None:
        """Its files are kept under the negative of its id, as its first job may be forgotten."""
        task = record.spec.task
        assert type(task) is CallRange
        row = (
            record.id, len(task.arguments), record.owner, record.serial, task.serial_step,
            record.name, record.context.id, record.position, schema.encode(record.spec),
        )  # fmt: skip
        self._db.execute("INSERT INTO call_ranges VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
        files = [
            (-record.id, name) for name, _ in inputs(task, record.context, record.spec.options)
        ]
        self._db.executemany("REPLACE INTO files VALUES (?, ?)", files)

    def save(self, parts: list[RangePart]) -> None:
        """One that is down to a single job goes."""
        rows = [
            (each.id, each.count, each.group, each.position) for each in parts if each.count > 1
        ]
        self._db.executemany("REPLACE INTO range_parts VALUES (?, ?, ?, ?, NULL, NULL)", rows)
        self._delete([each.id for each in parts if each.count == 1])

    def end(self, finals: list[Final]) -> None:
        rows = [(each.state, schema.encode(each), each.job) for each in finals]
        self._db.executemany("UPDATE range_parts SET state = ?, record = ? WHERE id = ?", rows)

    def _delete(self, ids: list[int]) -> None:
        self._db.executemany("DELETE FROM range_parts WHERE id = ?", [(each,) for each in ids])

    def take_out(self, ids: Collection[int], unwanted: set[int]) -> list[tuple[JobRecord, Final]]:
        """Removes the parts of these jobs, which have ended. Returns what needs ordinary rows."""
        taken: list[tuple[JobRecord, Final]] = []
        parts = dict.fromkeys(part for _, part in self._parts_of(ids))
        for part in parts:
            if wanted := [job for job in part.ids if job not in unwanted]:
                whole, final = self._range_of(part.id), self._final(part)
                records = (whole.part(job - whole.id, job - whole.id + 1) for job in wanted)
                taken += ((each, final.of_job(each.id)) for each in records)
        self._delete([part.id for part in parts])
        return taken

    def remove_unused(self, first: int, last: int) -> None:
        """The ranges among these jobs that have no part left."""
        query = f"""SELECT id FROM call_ranges AS whole WHERE {_OVERLAPPING} AND NOT EXISTS (
            SELECT 1 FROM range_parts WHERE id BETWEEN whole.id AND whole.id + whole.count - 1)"""
        ids = self._db.execute(query, (first, last, first)).fetchall()
        self._db.executemany("DELETE FROM call_ranges WHERE id = ?", ids)
        self._db.executemany("DELETE FROM files WHERE job = -?", ids)
