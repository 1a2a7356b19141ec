"""Reads a journal: what is live, and the history. It needs no controller, and never migrates."""

import sqlite3
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
from msgspec.msgpack import Decoder

from sexton.journal import schema
from sexton.journal.interface import PAGE, History, JobRow
from sexton.model import records, released
from sexton.model.jobs import FINAL, Context, Final, State
from sexton.model.pilots import PilotRecord
from sexton.model.records import EventRecord, JobRecord

MAX_SCANNED = 20 * PAGE  # the most rows that one step passes over
_CONTEXT = Decoder(Context)
_SPEC = Decoder(records.JobSpec)
_ATTEMPT_COUNTS = Decoder(records.AttemptCounts)
_FINAL = Decoder(Final)
_JOB = "SELECT id, owner, serial, name, context, spec, state, record FROM jobs"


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
        )

    def _job_record(self, row: Any, contexts: dict[int, Context]) -> JobRecord:
        job_id, owner, serial, name, context, spec, state, record = row
        if context not in contexts:
            found = self._rows("SELECT record FROM contexts WHERE id = ?", context)
            contexts[context] = self._decode(found[0][0] if found else b"", _CONTEXT)
        counts = self._decode(record, _ATTEMPT_COUNTS) if record and state is None else None
        spec = self._decode(spec, _SPEC)
        return JobRecord(job_id, owner, serial, name, contexts[context], spec, counts)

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

    def submitted(self, owner: int, serial: int, since: int) -> dict[int, int]:
        query = "SELECT serial, id FROM jobs WHERE id > ? AND owner = ? AND serial >= ?"
        return dict(self._rows(query, since, owner, serial))

    def _first_id_from(self, job_id: int) -> int:
        return self._rows("SELECT min(id) FROM jobs WHERE id >= ?", job_id)[0][0] or 0

    def pages(self, first: int, last: int, states: list[State] | None) -> Iterator[list[JobRow]]:
        ended = [state for state in states or FINAL if state in FINAL]
        live = states is None or len(ended) < len(states)
        wanted = f"(state IN ({_placeholders(ended)}){' OR state IS NULL' * live})"
        query = f"""
            SELECT id, name, state, record FROM jobs
            WHERE id BETWEEN ? AND ? AND {wanted if ended else "state IS NULL"}
            ORDER BY id LIMIT {PAGE}"""
        while first := self._first_id_from(first):
            if first > last:
                return
            end = min(last, first + MAX_SCANNED) if ended else last
            rows = self._rows(query, first, end, *ended)
            yield [
                JobRow(job_id, name, self._decode(record, _FINAL) if state else None)
                for job_id, name, state, record in rows
            ]
            first = (rows[-1][0] if len(rows) == PAGE else end) + 1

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
