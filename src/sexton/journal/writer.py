"""The journal: the jobs, the live attempts and nodes, and every event. One commit for each batch.

A start reads only what is live. A reserve of disk space is held in a file, and given up when the
disk fills, so that there is still room to record a kill or a `forget`.
"""

import os
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import msgspec
from msgspec.msgpack import Decoder

from sexton.core import records
from sexton.core.events import Restored
from sexton.core.state import ClusterState
from sexton.journal import schema
from sexton.journal.memory import PAGE, History, Row
from sexton.journal.schema import Damaged, seal, unseal
from sexton.model import released
from sexton.model.jobs import FINAL, Context, Final, State
from sexton.model.pilots import PilotRecord
from sexton.model.records import (
    AttemptCounts,
    AttemptRecord,
    Changes,
    EventRecord,
    JobRecord,
    JobSpec,
    NodeRecord,
)
from sexton.model.tasks import inputs

_RESERVE_BYTES = 4 << 20
_SCANNED = 20 * PAGE  # the most rows that one step passes over
_CONTEXT, _SPEC, _ATTEMPT_COUNTS, _FINAL = (
    Decoder(Context),
    Decoder(JobSpec),
    Decoder(AttemptCounts),
    Decoder(Final),
)
_json = msgspec.json.Encoder().encode
_JOB = "SELECT id, owner, serial, name, context, spec, state, record FROM jobs"


def _text(detail: dict[str, Any] | None) -> str:
    return _json(detail).decode() if detail else ""


def _marks(values: Collection[object]) -> str:
    return ",".join("?" * len(values))


class Journal(History):
    durable = True

    def __init__(
        self, cluster: ClusterState, path: str, clock: Callable[[], float] = time.time
    ) -> None:
        super().__init__(cluster)
        self.path = path
        self._clock = clock
        self._contexts: dict[int, Context] = {}  # some that are known to be stored
        with self._guard():
            self._db = self._open()
            counters = dict(self._db.execute("SELECT name, value FROM counters"))
        self.last_job = counters.get("last_job", 0)
        self.last_event = counters.get("last_event", 0)
        self._last_attempt = counters.get("last_attempt", 0)
        self._commits = counters.get("commits", 0)
        self.ended = Counter({state: counters.get(state, 0) for state in FINAL})
        self.renew_reserve()

    def _open(self) -> sqlite3.Connection:
        self._mark = os.open(f"{self.path}.commits", os.O_RDWR | os.O_CREAT, 0o600)
        commits = int.from_bytes(os.read(self._mark, 8))
        self._note_commits(commits)  # takes its disk block now
        return schema.connect(self.path, commits)

    def _note_commits(self, commits: int) -> None:
        """Never synced, so after a power cut it can only be behind."""
        with suppress(OSError):
            os.pwrite(self._mark, commits.to_bytes(8), 0)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, msgspec.DecodeError, Damaged, OSError) as error:
            raise schema.complaint(self.path, error) from None

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._guard():
            return self._db.execute(query, values).fetchall()

    def _unseal(self, blob: bytes, decoder: "Decoder[Any]") -> Any:
        try:
            record = unseal(blob, decoder)
        except Damaged as error:
            raise schema.complaint(self.path, error) from None
        if type(record) is Final:
            released.outcome(record.outcome)
        return record

    def restore(self) -> Restored:
        def every(table: str, kind: type) -> list[Any]:
            decoder: Decoder[Any] = Decoder(kind)
            rows = self._rows(f"SELECT record FROM {table}")
            return [self._unseal(blob, decoder) for (blob,) in rows]

        def live_jobs() -> Iterator[JobRecord]:
            contexts: dict[int, Context] = {}
            with self._guard():
                for row in self._db.execute(f"{_JOB} WHERE state IS NULL ORDER BY id"):
                    yield self._job_record(row, contexts)
            schema.trust(self._db)

        nodes, attempts = every("nodes", NodeRecord), every("attempts", AttemptRecord)
        return Restored(
            self.last_job,
            self._last_attempt,
            list(map(released.node, nodes)),
            live_jobs(),
            attempts,
            list(map(released.pilot, every("pilots", PilotRecord))),
        )

    def _job_record(self, row: Any, contexts: dict[int, Context]) -> JobRecord:
        job_id, owner, serial, name, context, spec, state, record = row
        if context not in contexts:
            found = self._rows("SELECT record FROM contexts WHERE id = ?", context)
            contexts[context] = self._unseal(found[0][0] if found else b"", _CONTEXT)
        counts = self._unseal(record, _ATTEMPT_COUNTS) if record and state is None else None
        return JobRecord(
            job_id, owner, serial, name, contexts[context], self._unseal(spec, _SPEC), counts
        )

    def renew_reserve(self) -> None:
        path = f"{self.path}.reserve"
        try:
            disk = os.statvfs(os.path.dirname(self.path))
            size = min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 16)
            free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
            if disk.f_blocks and not free:
                self.short_of_room = True
                return
            if not os.path.exists(path) or os.path.getsize(path) < size:
                if free < 2 * size:
                    self.short_of_room = True
                    return
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(os.urandom(1 << 16) * (size >> 16))  # zeros might be compressed
                    file.write(bytes(size & 0xFFFF))
            self.short_of_room = False
        except OSError:
            self._give_up_reserve()

    def _give_up_reserve(self) -> None:
        self.short_of_room = True
        with suppress(OSError):
            os.unlink(f"{self.path}.reserve")

    def _transact(self, write: Callable[[], object], counters: dict[str, int]) -> None:
        counters["commits"] = self._commits + 1

        def attempt() -> None:
            try:
                self._db.execute("BEGIN")
                write()
                self._db.executemany("REPLACE INTO counters VALUES (?, ?)", counters.items())
                self._db.execute("COMMIT")
            except BaseException:
                self._contexts.clear()
                if self._db.in_transaction:
                    self._db.execute("ROLLBACK")
                raise

        with self._guard():
            try:
                attempt()
            except sqlite3.OperationalError:
                self._give_up_reserve()
                with suppress(sqlite3.OperationalError):
                    self._db.execute("PRAGMA wal_checkpoint(RESTART)")
                attempt()
        self._commits += 1
        self._note_commits(self._commits)

    def commit(self) -> None:
        changes = records.pending(self._cluster)
        ended = self.ended.copy()
        for final in changes.finals:
            ended[final.state] += 1
        counters = {
            "last_job": changes.last_job,
            "last_attempt": changes.last_attempt,
            "last_event": self.last_event + len(changes.entries),
            **{str(state): count for state, count in ended.items() if changes.finals},
        }
        self._transact(partial(self._write, changes), counters)
        self.ended, self.last_job, self.last_event = ended, changes.last_job, counters["last_event"]

    def _write(self, changes: Changes) -> None:
        def many(statement: str, rows: list[Any]) -> None:
            if rows:
                self._db.executemany(statement, rows)

        jobs, finals, now = changes.jobs, changes.finals, self._clock()
        fresh = {job.context.id: job.context for job in jobs}
        fresh = {key: context for key, context in fresh.items() if key not in self._contexts}
        many("REPLACE INTO contexts VALUES (?, ?)", [(k, seal(v)) for k, v in fresh.items()])
        self._contexts = fresh or self._contexts
        schema.insert(
            self._db,
            "jobs",
            "(?, NULL, ?, ?, ?, ?, ?, NULL, NULL, ?)",
            [
                (j.id, j.name, j.spec.options.key, j.owner, j.serial, j.context.id, seal(j.spec))
                for j in jobs
            ],
        )
        many(
            "UPDATE jobs SET record = ? WHERE id = ?",
            [(seal(counts), job_id) for job_id, counts in changes.attempt_counts],
        )
        many(
            "UPDATE jobs SET state = ?, record = ? WHERE id = ?",
            [(final.state, seal(final), final.job) for final in finals],
        )
        files = [
            (job.id, name)
            for job in jobs
            for name, _ in inputs(job.spec.task, job.context, job.spec.options)
        ]
        files += [(final.job, name) for final in finals for name, _ in final.outcome.files()]
        many("REPLACE INTO files VALUES (?, ?)", files)
        many("REPLACE INTO attempts VALUES (?, ?)", [(a.id, seal(a)) for a in changes.attempts])
        many("DELETE FROM attempts WHERE id = ?", [(each,) for each in changes.attempts_over])
        many("REPLACE INTO nodes VALUES (?, ?)", [(n.info.name, seal(n)) for n in changes.nodes])
        many("DELETE FROM nodes WHERE name = ?", [(name,) for name in changes.nodes_over])
        many("REPLACE INTO pilots VALUES (?, ?)", [(p.id, seal(p)) for p in changes.pilots])
        many("DELETE FROM pilots WHERE id = ?", [(each,) for each in changes.pilots_over])
        # sqlite3 looks for an adapter for None and for bytes, which takes as long as the insert.
        schema.insert(
            self._db,
            "events",
            "(?, ?, ?, nullif(?, 0), nullif(?, 0), nullif(?, ''), nullif(?, ''))",
            [
                (seq, now, e.type, e.job or 0, e.attempt or 0, e.node or "", _text(e.detail))
                for seq, e in enumerate(changes.entries, self.last_event + 1)
            ],
        )
        many(
            "UPDATE jobs SET retried_as = ? WHERE id = ?",
            [(e.detail["as"], e.job) for e in changes.entries if e.type == "retry" and e.detail],
        )

    def _among(self, query: str, ids: Collection[int]) -> Iterator[Any]:
        ordered = list(ids)
        for start in range(0, len(ordered), 500):
            some = ordered[start : start + 500]
            yield from self._rows(f"{query} AND id IN ({_marks(some)})", *some)

    def outcomes(self, ids: Collection[int]) -> dict[int, bool]:
        return dict(self._among("SELECT id, state = 'done' FROM jobs WHERE state NOTNULL", ids))

    def finals(self, ids: Collection[int]) -> dict[int, Final]:
        rows = self._among("SELECT id, record FROM jobs WHERE state NOTNULL", ids)
        return {job_id: self._unseal(record, _FINAL) for job_id, record in rows}

    def retried(self, ids: Collection[int]) -> dict[int, int]:
        return dict(self._among("SELECT id, retried_as FROM jobs WHERE retried_as NOTNULL", ids))

    def done_with_key(self, key: str) -> int | None:
        query = "SELECT max(id) FROM jobs WHERE key = ? AND state = 'done'"
        found: int | None = self._rows(query, key)[0][0]
        return found

    def submitted(self, owner: int, serial: int, since: int) -> dict[int, int]:
        query = "SELECT serial, id FROM jobs WHERE id > ? AND owner = ? AND serial >= ?"
        return dict(self._rows(query, since, owner, serial))

    def pages(self, first: int, last: int, states: list[State] | None) -> Iterator[list[Row]]:
        ended = [state for state in states or FINAL if state in FINAL]
        live = states is None or len(ended) < len(states)
        wanted = f"(state IN ({_marks(ended)}){' OR state IS NULL' * live})"
        query = f"""
            SELECT id, name, state, record FROM jobs
            WHERE id BETWEEN ? AND ? AND {wanted if ended else "state IS NULL"}
            ORDER BY id LIMIT {PAGE}"""
        while first := self._rows("SELECT min(id) FROM jobs WHERE id >= ?", first)[0][0]:
            if first > last:
                return
            end = min(last, first + _SCANNED) if ended else last
            rows = self._rows(query, first, end, *ended)
            yield [
                Row(job_id, name, self._unseal(record, _FINAL) if state else None)
                for job_id, name, state, record in rows
            ]
            first = (rows[-1][0] if len(rows) == PAGE else end) + 1

    def job(self, job_id: int) -> JobRecord | None:
        rows = self._rows(f"{_JOB} WHERE id = ?", job_id)
        return self._job_record(rows[0], self._contexts) if rows else None

    def events(self, job: int | None, after: int) -> list[tuple[int, float, EventRecord]]:
        which, values = ("", ()) if job is None else ("job = ? AND", (job,))
        query = f"SELECT * FROM events WHERE {which} seq > ? ORDER BY seq LIMIT {PAGE}"
        with self._guard():
            return [
                (
                    seq,
                    when,
                    EventRecord(kind, job, attempt, node, msgspec.json.decode(detail or "null")),
                )
                for seq, when, kind, job, attempt, node, detail in self._rows(query, *values, after)
            ]

    def facts(self, job_id: int) -> dict[str, Any]:
        query = "SELECT type, max(time) FROM events WHERE job = ? GROUP BY type"
        return dict(self._rows(query, job_id)) | {"retried_as": self.retried([job_id]).get(job_id)}

    def moments(self, after: int, last: int, most: int, newest: bool) -> list[Any]:
        """The first or the newest of the events that move a grant or a node's size, in order."""
        rows = self._rows(
            f"""SELECT seq, time, type, job, attempt, node, detail, CASE WHEN type = 'grant'
                    THEN (SELECT substr(name, 1, 200) FROM jobs WHERE id = job) END
                FROM events WHERE seq > ? AND seq <= ? AND node NOTNULL
                ORDER BY seq {"DESC" * newest} LIMIT ?""",
            after, last, most,
        )  # fmt: skip
        return rows[::-1] if newest else rows

    def ledger_lines(self, after: int, last: int, job: int | None = None) -> list[Any]:
        """For the audit, which reads the rows as they are."""
        which, values = ("", ()) if job is None else ("job = ? AND", (job,))
        return self._rows(
            f"""SELECT seq, type, job, attempt, node FROM events WHERE {which} seq > ? AND seq <= ?
                AND type IN ('grant', 'release', 'void_release') ORDER BY seq""",
            *values, after, last,
        )  # fmt: skip

    def forget(self, finals: list[Final]) -> None:
        ended = self.ended.copy()
        ended.subtract(final.state for final in finals)

        def write() -> None:
            for table, column in (("jobs", "id"), ("events", "job"), ("files", "job")):
                ids = [(final.job,) for final in finals]
                self._db.executemany(f"DELETE FROM {table} WHERE {column} = ?", ids)

        self._transact(write, {str(state): count for state, count in ended.items()})
        self.ended = ended

    def has_file(self, name: str) -> bool:
        return bool(self._rows("SELECT 1 FROM files WHERE name = ? LIMIT 1", name))

    def shrink(self) -> Iterator[None]:
        """Gives back the room of what was forgotten, a step at a time."""
        unused = {key for (key,) in self._rows("SELECT id FROM contexts")}
        first = 0
        while unused and (
            first := self._rows("SELECT min(id) FROM jobs WHERE id > ?", first)[0][0]
        ):
            query = "SELECT DISTINCT context FROM jobs WHERE id BETWEEN ? AND ?"
            unused -= {key for (key,) in self._rows(query, first, first + _SCANNED)}
            first = min(first + _SCANNED, self.last_job)
            yield
        self._contexts.clear()
        if unused:
            delete = partial(self._db.executemany, "DELETE FROM contexts WHERE id = ?")
            self._transact(lambda: delete([(key,) for key in unused]), {})
        while self._rows("PRAGMA freelist_count")[0][0]:
            with self._guard():
                self._db.executescript("PRAGMA incremental_vacuum(1000)")
            yield
        self._rows("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with suppress(sqlite3.Error):
            self._db.close()
        os.close(self._mark)
