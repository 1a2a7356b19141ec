"""Reads a journal: what is live, and the history. It needs no controller, and never migrates."""

import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from heapq import merge
from itertools import islice
from typing import Any

import msgspec
from msgspec import structs
from msgspec.msgpack import Decoder

from sexton.journal import format1, schema
from sexton.journal.call_ranges import CallRangeTable
from sexton.journal.events import EventTable, Numbered
from sexton.journal.interface import PAGE, Filter, History, JobRow
from sexton.model import records, released
from sexton.model.groups import GroupRecord
from sexton.model.jobs import FINAL, Context, Final, Outcome, State
from sexton.model.pilots import PilotRecord
from sexton.model.records import JobRecord

MAX_SCANNED = 20 * PAGE  # the most rows that one step passes over
_CONTEXT = Decoder(Context)
_SPEC = Decoder(records.JobSpec)
_ATTEMPT_COUNTS = Decoder(records.AttemptCounts)
_FINAL = Decoder(Final)
_GROUP = Decoder(GroupRecord)
_OUTCOME = Decoder(Outcome)
_FUNCTION = Decoder(bytes)
_INPUT = "group_name, position, params, origin"
_JOB = f"""SELECT id, owner, serial, name, context, spec,
    (SELECT record FROM functions WHERE functions.id = function), function, state, record, {_INPUT}
    FROM jobs"""
_ROW = f"SELECT id, name, state, record, {_INPUT}, retried_as FROM jobs"


def _placeholders(values: Collection[object]) -> str:
    return ",".join("?" * len(values))


class JournalReader(History):
    def __init__(self, path: str) -> None:
        """The caller must hold the state directory's lock."""
        self.path = path
        self._contexts: dict[int, Context] = {}  # some that are known to be stored
        with self._user_errors():
            self._db = self._open()
            self._counters = dict(self._db.execute("SELECT name, value FROM counters"))
        self._events = EventTable(self._db)
        self._call_ranges = CallRangeTable(self._db, lambda key: self._context(key, self._contexts))
        self.last_job = self._counters.get("last_job", 0)
        self.last_event = self._counters.get("last_event", 0)
        self.ended = Counter({state: self._counters.get(state, 0) for state in FINAL})

    def _open(self) -> sqlite3.Connection:
        db = schema.connect(self.path)
        if schema.format_of(db) == 1:
            format1.adapt(db)
        db.execute("PRAGMA query_only = ON")
        return db

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self._db.close()

    @contextmanager
    def _user_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError, schema.Damaged, OSError) as error:
            raise schema.user_error(self.path, error) from None

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._user_errors():
            return self._db.execute(query, values).fetchall()

    def _decode(self, blob: bytes, decoder: "Decoder[Any]") -> Any:
        try:
            record = schema.decode(blob, decoder)
        except schema.Damaged as error:
            raise schema.user_error(self.path, error) from None
        if type(record) is Final:
            released.outcome(record.outcome)
        return record

    def snapshot(self) -> records.Snapshot:
        """Only what is live, so a start takes no longer for a long history."""

        def every(table: str, kind: type) -> list[Any]:
            decoder: Decoder[Any] = Decoder(kind)
            rows = self._rows(f"SELECT record FROM {table}")
            return [self._decode(blob, decoder) for (blob,) in rows]

        def live_jobs() -> Iterator[JobRecord]:
            contexts: dict[int, Context] = {}
            with self._user_errors():
                rows = self._db.execute(f"{_JOB} WHERE state IS NULL ORDER BY id")
                singles = (self._job_record(row, contexts) for row in rows)
                yield from merge(self._call_ranges.live(), singles, key=lambda each: each.id)
            schema.mark_undamaged(self._db)

        return records.Snapshot(
            self.last_job,
            self._counters.get("last_attempt", 0),
            list(map(released.node, every("nodes", records.NodeRecord))),
            live_jobs(),
            every("attempts", records.AttemptRecord),
            list(map(released.pilot, every("pilots", PilotRecord))),
            every("groups WHERE is_live", GroupRecord),
            every("ranges ORDER BY id", records.RangeRecord),
        )

    def _context(self, key: int, known: dict[int, Context]) -> Context:
        if key not in known:
            found = self._rows("SELECT record FROM contexts WHERE id = ?", key)
            known[key] = self._decode(found[0][0] if found else b"", _CONTEXT)
        return known[key]

    def _job_record(self, row: Any, contexts: dict[int, Context]) -> JobRecord:
        job_id, owner, serial, name, key, spec, function, has_function, *rest = row
        state, record, group, position, params, origin = rest
        context = self._context(key, contexts)
        counts = self._decode(record, _ATTEMPT_COUNTS) if record and state is None else None
        spec = self._decode(spec, _SPEC)
        if has_function:
            spec.task.function = self._decode(function, _FUNCTION)
        if group != spec.options.group:  # it was adopted
            spec.options = structs.replace(spec.options, group=group)
        of_input = position or 0, params or b"", origin or 0
        return JobRecord(job_id, owner, serial, name, context, spec, counts, *of_input)

    def _job_rows(self, condition: str, *values: object) -> list[JobRow]:
        return [
            JobRow(
                job_id, name, self._decode(record, _FINAL) if state else None, group,
                position or 0, params or b"", origin or 0, retried_as,
            )
            for job_id, name, state, record, group, position, params, origin, retried_as
            in self._rows(f"{_ROW} WHERE {condition}", *values)
        ]  # fmt: skip

    def _by_ids(self, query: str, ids: Collection[int]) -> Iterator[Any]:
        ordered = list(ids)
        for start in range(0, len(ordered), 500):
            some = ordered[start : start + 500]
            yield from self._rows(f"{query} AND id IN ({_placeholders(some)})", *some)

    def are_done(self, ids: Collection[int]) -> dict[int, bool]:
        found = dict(self._by_ids("SELECT id, state = 'done' FROM jobs WHERE state NOTNULL", ids))
        with self._user_errors():
            return found | self._call_ranges.are_done(ids - found.keys())

    def finals(self, ids: Collection[int]) -> dict[int, Final]:
        rows = self._by_ids("SELECT id, record FROM jobs WHERE state NOTNULL", ids)
        found = {job_id: self._decode(record, _FINAL) for job_id, record in rows}
        with self._user_errors():
            return found | self._call_ranges.finals(ids - found.keys())

    def retried(self, ids: Collection[int]) -> dict[int, int]:
        return dict(self._by_ids("SELECT id, retried_as FROM jobs WHERE retried_as NOTNULL", ids))

    def done_with_key(self, key: str) -> int | None:
        query = "SELECT max(id) FROM jobs WHERE key = ? AND state = 'done'"
        found: int | None = self._rows(query, key)[0][0]
        return found

    def failed_with_key(self, key: str) -> JobRow | None:
        condition = "key = ? AND state != 'done' AND retried_as ISNULL ORDER BY id DESC LIMIT 1"
        return next(iter(self._job_rows(condition, key)), None)

    def origins(self, first: int, last: int) -> list[int]:
        # Of a wide range, it is quicker to go through the retries.
        index = "origin > 0 AND +id" if last - first > PAGE else "+origin > 0 AND id"
        rows = self._rows(f"SELECT origin FROM jobs WHERE {index} BETWEEN ? AND ?", first, last)
        return [origin for (origin,) in rows]

    def replaced_by(self, row: JobRow) -> list[JobRow]:
        condition = "(id = ? OR origin = ?) AND id < ?"
        return self._job_rows(condition, row.origin, row.origin, row.id) if row.origin else []

    def earlier_output(self, job_id: int, number: int) -> Outcome | None:
        rows = self._rows("SELECT record FROM outputs WHERE job = ? AND number = ?", job_id, number)
        return self._decode(rows[0][0], _OUTCOME) if rows else None

    def group(self, name: str) -> GroupRecord | None:
        rows = self._rows("SELECT record FROM groups WHERE name = ?", name)
        return self._decode(rows[0][0], _GROUP) if rows else None

    def groups(self, after: tuple[int, str], limit: int) -> list[GroupRecord]:
        order = "first_origin, name" if limit > 0 else "first_origin DESC, name DESC"
        query = f"SELECT record FROM groups WHERE (first_origin, name) > (?, ?) ORDER BY {order}"
        rows = self._rows(f"{query} LIMIT ?", *after, abs(limit))
        return [self._decode(record, _GROUP) for (record,) in rows[:: 1 if limit > 0 else -1]]

    def origin_at(self, group: str, position: int) -> int | None:
        rows = self._rows(
            """SELECT origin + ?2 - position FROM positions WHERE name = ?1 AND position <= ?2
               ORDER BY position DESC LIMIT 1""",
            group, position,
        )  # fmt: skip
        return rows[0][0] if rows else None

    def count_ended(self, group: GroupRecord, size: int) -> Counter[State]:
        counts: Counter[State] = Counter()
        for within in ("origin ISNULL AND id", "origin"):
            query = f"""SELECT state, count(*) FROM jobs WHERE {within} BETWEEN ? AND ?
                AND group_name = ? AND position <= ? AND state NOTNULL AND retried_as ISNULL
                GROUP BY state"""
            counts.update(
                dict(self._rows(query, group.first_origin, group.last_origin, group.name, size))
            )
        with self._user_errors():
            about = group.name, group.first_origin, group.last_origin, size
            counts.update(self._call_ranges.count_ended(*about))
        return counts

    def submitted(self, owner: int, serial: int, since: int) -> dict[int, int]:
        """The jobs of a range share a serial, which stands for the first."""
        query = "SELECT serial, min(id) FROM jobs WHERE id > ? AND owner = ? AND serial >= ?"
        found = dict(self._rows(f"{query} GROUP BY serial", since, owner, serial))
        with self._user_errors():
            return found | self._call_ranges.submitted(owner, serial, since)

    def _first_from(self, number: int, column: str = "id") -> int:
        query = f"SELECT {column} FROM jobs WHERE {column} >= ? ORDER BY {column} LIMIT 1"
        return next((found for (found,) in self._rows(query, number)), 0)

    def page(self, first: int, last: int, wanted: Filter) -> tuple[list[JobRow], int]:
        ended = [state for state in wanted.states or FINAL if state in FINAL]
        live = wanted.states is None or len(ended) < len(wanted.states)
        test = f"(state IN ({_placeholders(ended)}){' OR state IS NULL' * live})"
        test, values = (test if ended else "state IS NULL"), [*map(str, ended)]
        if wanted.group is not None:
            test, values = f"{test} AND group_name = ?", [*values, wanted.group]
        tests = {"id": test}  # by the column that gives the order
        if wanted.by_input:
            latest = f"{test} AND retried_as ISNULL"
            tests = {"id": f"{latest} AND origin ISNULL", "origin": latest}
        if ended and first < last:
            starts = [self._first_from(first, column) for column in tests]
            with self._user_errors():
                starts.append(self._call_ranges.first_from(first))
            first = min(filter(None, starts), default=last)
            last = min(last, first + MAX_SCANNED)
        with self._user_errors():
            rows = self._call_ranges.page(first, last, test, *values)
        found = {row.id: row for row in rows}
        last = rows[-1].id if len(rows) == PAGE else last
        for column, test in tests.items():
            condition = f"{column} BETWEEN ? AND ? AND {test} ORDER BY {column} LIMIT {PAGE}"
            rows = self._job_rows(condition, first, last, *values)
            found |= {getattr(row, column): row for row in rows}
            last = getattr(rows[-1], column) if len(rows) == PAGE else last
        return [found[key] for key in sorted(found) if key <= last], last

    def job(self, job_id: int) -> JobRecord | None:
        rows = self._rows(f"{_JOB} WHERE id = ?", job_id)
        if rows:
            return self._job_record(rows[0], self._contexts)
        with self._user_errors():
            return self._call_ranges.job(job_id)

    def why_missing(self, job_id: int) -> str:
        return f"there is no job {job_id}: it was forgotten"

    def events(self, job: int | None, after: int) -> list[Numbered]:
        table, last = self._events, self.last_event
        found = table.between(after, last) if job is None else table.of_job(job, after)
        with self._user_errors():
            return list(islice(found, PAGE))

    def began(self) -> float | None:
        with self._user_errors():
            return next((time for _, time, _ in self._events.between(0, self.last_event)), None)

    def jobs_with_events(self, after: int, last: int) -> list[int]:
        with self._user_errors():
            return list({each.job for _, _, each in self._events.between(after, last) if each.job})

    def event_times(self, job_id: int) -> dict[str, float]:
        with self._user_errors():
            return {each.type: time for _, time, each in self._events.of_job(job_id)}

    def timeline_events(self, after: int, last: int, limit: int, newest: bool) -> list[Any]:
        events = (self._events.newest_first if newest else self._events.between)(after, last)
        with self._user_errors():
            found = list(islice((each for each in events if each[2].node), limit))
            ids = {each.job or 0 for _, _, each in found if each.type == "grant"}
            names = dict(self._by_ids("SELECT id, substr(name, 1, 200) FROM jobs WHERE 1", ids))
            names |= self._call_ranges.names(ids - names.keys())
        return [
            (
                seq, time, each.type, each.job, each.attempt, each.node,
                msgspec.json.encode(each.detail).decode() if each.detail else None,
                names.get(each.job) if each.type == "grant" else None,
            )
            for seq, time, each in found[:: -1 if newest else 1]
        ]  # fmt: skip

    def grant_events(self, after: int, last: int, job: int | None = None) -> list[Any]:
        table = self._events
        with self._user_errors():
            return [
                (seq, each.type, each.job, each.attempt, each.node)
                for seq, _, each in (
                    table.of_job(job, after) if job else table.between(after, last)
                )
                if each.type in ("grant", "release", "void_release") and seq <= last
            ]
