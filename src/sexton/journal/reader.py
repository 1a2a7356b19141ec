"""Reads a journal: what is live, and the history. It needs no controller, and never migrates."""

import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from msgspec import structs
from msgspec.msgpack import Decoder

from sexton.journal import format1, schema
from sexton.journal.interface import PAGE, Filter, History, JobRow
from sexton.model import records, released
from sexton.model.groups import GroupRecord
from sexton.model.jobs import FINAL, Context, Final, Outcome, State
from sexton.model.pilots import PilotRecord
from sexton.model.records import EventRecord, JobRecord

MAX_SCANNED = 20 * PAGE  # the most rows that one step passes over
_CONTEXT = Decoder(Context)
_SPEC = Decoder(records.JobSpec)
_ATTEMPT_COUNTS = Decoder(records.AttemptCounts)
_FINAL = Decoder(Final)
_GROUP = Decoder(GroupRecord)
_OUTCOME = Decoder(Outcome)
_INPUT = "group_name, position, params, origin"
_JOB = f"SELECT id, owner, serial, name, context, spec, state, record, {_INPUT} FROM jobs"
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
                for row in self._db.execute(f"{_JOB} WHERE state IS NULL ORDER BY id"):
                    yield self._job_record(row, contexts)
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

    def _job_record(self, row: Any, contexts: dict[int, Context]) -> JobRecord:
        job_id, owner, serial, name, context, spec, state, record, group, *rest = row
        if context not in contexts:
            found = self._rows("SELECT record FROM contexts WHERE id = ?", context)
            contexts[context] = self._decode(found[0][0] if found else b"", _CONTEXT)
        counts = self._decode(record, _ATTEMPT_COUNTS) if record and state is None else None
        spec = self._decode(spec, _SPEC)
        if group != spec.options.group:  # it was adopted
            spec.options = structs.replace(spec.options, group=group)
        position, params, origin = rest
        of_input = position or 0, params or b"", origin or 0
        return JobRecord(job_id, owner, serial, name, contexts[context], spec, counts, *of_input)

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
        return dict(self._by_ids("SELECT id, state = 'done' FROM jobs WHERE state NOTNULL", ids))

    def finals(self, ids: Collection[int]) -> dict[int, Final]:
        rows = self._by_ids("SELECT id, record FROM jobs WHERE state NOTNULL", ids)
        return {job_id: self._decode(record, _FINAL) for job_id, record in rows}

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
        return counts

    def submitted(self, owner: int, serial: int, since: int) -> dict[int, int]:
        """The jobs of a range share a serial, which stands for the first."""
        query = "SELECT serial, min(id) FROM jobs WHERE id > ? AND owner = ? AND serial >= ?"
        return dict(self._rows(f"{query} GROUP BY serial", since, owner, serial))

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
            test += " AND retried_as ISNULL"
            tests = {"id": f"{test} AND origin ISNULL", "origin": test}
        if ended and first < last:
            starts = (self._first_from(first, column) for column in tests)
            first = min(filter(None, starts), default=last)
            last = min(last, first + MAX_SCANNED)
        found: dict[int, JobRow] = {}
        for column, test in tests.items():
            condition = f"{column} BETWEEN ? AND ? AND {test} ORDER BY {column} LIMIT {PAGE}"
            rows = self._job_rows(condition, first, last, *values)
            found |= {getattr(row, column): row for row in rows}
            last = getattr(rows[-1], column) if len(rows) == PAGE else last
        return [found[key] for key in sorted(found) if key <= last], last

    def job(self, job_id: int) -> JobRecord | None:
        rows = self._rows(f"{_JOB} WHERE id = ?", job_id)
        return self._job_record(rows[0], self._contexts) if rows else None

    def events(self, job: int | None, after: int) -> list[tuple[int, float, EventRecord]]:
        which, values = ("", ()) if job is None else ("job = ? AND", (job,))
        query = f"SELECT * FROM events WHERE {which} seq > ? ORDER BY seq LIMIT {PAGE}"
        with self._user_errors():
            return [
                (
                    seq,
                    when,
                    EventRecord(kind, job, attempt, node, msgspec.json.decode(detail or "null")),
                )
                for seq, when, kind, job, attempt, node, detail in self._rows(query, *values, after)
            ]

    def why_missing(self, job_id: int) -> str:
        return f"there is no job {job_id}: it was forgotten"

    def began(self) -> float | None:
        rows = self._rows("SELECT time FROM events ORDER BY seq LIMIT 1")
        return rows[0][0] if rows else None

    def jobs_with_events(self, after: int, last: int) -> list[int]:
        query = "SELECT DISTINCT +job FROM events WHERE seq > ? AND seq <= ? AND +job NOTNULL"
        return [job for (job,) in self._rows(query, after, last)]

    def event_times(self, job_id: int) -> dict[str, float]:
        query = "SELECT type, max(time) FROM events WHERE job = ? GROUP BY type"
        return dict(self._rows(query, job_id))

    def timeline_events(self, after: int, last: int, limit: int, newest: bool) -> list[Any]:
        rows = self._rows(
            f"""SELECT seq, time, type, job, attempt, node, detail, CASE WHEN type = 'grant'
                    THEN (SELECT substr(name, 1, 200) FROM jobs WHERE id = job) END
                FROM events WHERE seq > ? AND seq <= ? AND node NOTNULL
                ORDER BY seq {"DESC" * newest} LIMIT ?""",
            after, last, limit,
        )  # fmt: skip
        return rows[::-1] if newest else rows

    def grant_events(self, after: int, last: int, job: int | None = None) -> list[Any]:
        which, values = ("", ()) if job is None else ("job = ? AND", (job,))
        return self._rows(
            f"""SELECT seq, type, job, attempt, node FROM events WHERE {which} seq > ? AND seq <= ?
                AND type IN ('grant', 'release', 'void_release') ORDER BY seq""",
            *values, after, last,
        )  # fmt: skip
