"""Writes the journal, in one transaction for each batch.

A reserve of disk space is held in a file, and given up when the disk fills, so that there is still
room to record a kill or a `forget`.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from sexton.journal import migrations, schema
from sexton.journal.interface import JobRow, Journal
from sexton.journal.reader import MAX_SCANNED, JournalReader
from sexton.journal.schema import encode
from sexton.model.jobs import Final
from sexton.model.records import Changes, GroupChanges
from sexton.model.tasks import inputs

_RESERVE_BYTES = 4 << 20
_json = msgspec.json.Encoder().encode


def _text(detail: dict[str, Any] | None) -> str:
    return _json(detail).decode() if detail else ""


class JournalWriter(JournalReader, Journal):
    def __init__(self, path: str, clock: Callable[[], float] = time.time) -> None:
        super().__init__(path)
        self._clock = clock
        self._commits = self._counters.get("commits", 0)
        self.is_disk_full = False
        self.renew_reserve()

    def _open(self) -> sqlite3.Connection:
        self._commits_file = os.open(f"{self.path}.commits", os.O_RDWR | os.O_CREAT, 0o600)
        self._note_commits(schema.known_commits(self.path))  # takes its disk block now
        db = schema.connect(self.path)
        migrations.migrate(db, self.path)
        return db

    def close(self) -> None:
        super().close()
        os.close(self._commits_file)

    def _note_commits(self, commits: int) -> None:
        """Never synced, so after a power cut it can only be behind."""
        with suppress(OSError):
            os.pwrite(self._commits_file, commits.to_bytes(8), 0)

    def renew_reserve(self) -> None:
        path = f"{self.path}.reserve"
        try:
            disk = os.statvfs(os.path.dirname(self.path))
            size = min(_RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 16)
            free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
            if disk.f_blocks and not free:
                self.is_disk_full = True
                return
            if not os.path.exists(path) or os.path.getsize(path) < size:
                if free < 2 * size:
                    self.is_disk_full = True
                    return
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(os.urandom(1 << 16) * (size >> 16))  # zeros might be compressed
                    file.write(bytes(size & 0xFFFF))
            self.is_disk_full = False
        except OSError:
            self._give_up_reserve()

    def _give_up_reserve(self) -> None:
        self.is_disk_full = True
        with suppress(OSError):
            os.unlink(f"{self.path}.reserve")

    def _transact(self, write: Callable[[], object], counters: dict[str, int]) -> None:
        counters["commits"] = self._commits + 1

        def attempt() -> None:
            try:
                with schema.transaction(self._db):
                    write()
                    self._db.executemany("REPLACE INTO counters VALUES (?, ?)", counters.items())
            except BaseException:
                self._contexts.clear()
                raise

        with self._user_errors():
            try:
                attempt()
            except sqlite3.OperationalError:
                self._give_up_reserve()
                with suppress(sqlite3.OperationalError):
                    self._db.execute("PRAGMA wal_checkpoint(RESTART)")
                attempt()
        self._commits += 1
        self._note_commits(self._commits)

    def commit(
        self,
        last_job: int,
        events: int,
        finals: list[Final],
        groups: GroupChanges | None,
        changes: Callable[[], Changes],
    ) -> None:
        batch, ended = changes(), self.ended.copy()
        ended.update(final.state for final in finals)
        ended.subtract(each.state for each in batch.replacements)
        counters = {
            "last_job": last_job,
            "last_attempt": batch.last_attempt,
            "last_event": self.last_event + events,
            **{str(state): count for state, count in ended.items() if count != self.ended[state]},
        }
        self._transact(partial(self._write, batch, groups), counters)
        self.ended, self.last_job, self.last_event = ended, last_job, counters["last_event"]

    def _many(self, statement: str, rows: list[Any]) -> None:
        if rows:
            self._db.executemany(statement, rows)

    def _write(self, changes: Changes, groups: GroupChanges | None) -> None:
        many = self._many
        jobs, finals, now = changes.jobs, changes.finals, self._clock()
        fresh = {job.context.id: job.context for job in jobs}
        fresh = {key: context for key, context in fresh.items() if key not in self._contexts}
        many("REPLACE INTO contexts VALUES (?, ?)", [(k, encode(v)) for k, v in fresh.items()])
        self._contexts = fresh or self._contexts
        schema.insert(
            self._db,
            "jobs",
            "(?, NULL, ?, ?, ?, ?, ?, NULL, NULL, ?, "
            "nullif(?, ''), nullif(?, 0), nullif(?, ''), nullif(?, 0))",
            [
                (
                    j.id, j.name, j.spec.options.key, j.owner, j.serial, j.context.id,
                    encode(j.spec), j.spec.options.group or "", j.position, j.params or "",
                    j.origin,
                )
                for j in jobs
            ],
        )  # fmt: skip
        many(
            "UPDATE jobs SET record = ? WHERE id = ?",
            [(encode(counts), job_id) for job_id, counts in changes.attempt_counts],
        )
        many(
            "UPDATE jobs SET state = ?, record = ? WHERE id = ?",
            [(final.state, encode(final), final.job) for final in finals],
        )
        needed = ((job.id, inputs(job.spec.task, job.context, job.spec.options)) for job in jobs)
        files = [(job_id, name) for job_id, some in needed for name, _ in some]
        files += [(final.job, name) for final in finals for name, _ in final.outcome.files()]
        files += [(old.job, name) for old in changes.outputs for name, _ in old.outcome.files()]
        many("REPLACE INTO files VALUES (?, ?)", files)
        many("REPLACE INTO attempts VALUES (?, ?)", [(a.id, encode(a)) for a in changes.attempts])
        many("DELETE FROM attempts WHERE id = ?", [(each,) for each in changes.attempts_over])
        many("REPLACE INTO nodes VALUES (?, ?)", [(n.info.name, encode(n)) for n in changes.nodes])
        many("DELETE FROM nodes WHERE name = ?", [(name,) for name in changes.nodes_over])
        many("REPLACE INTO pilots VALUES (?, ?)", [(p.id, encode(p)) for p in changes.pilots])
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
            [(each.retry, each.job) for each in changes.replacements],
        )
        many(
            "UPDATE jobs SET group_name = ?, position = ?, params = ? WHERE id = ?",
            [(each.group, each.position, each.params, each.job) for each in changes.adoptions],
        )
        many(
            "REPLACE INTO outputs VALUES (?, ?, ?)",
            [(each.job, each.number, encode(each.outcome)) for each in changes.outputs],
        )
        many(
            "REPLACE INTO ranges VALUES (?, ?)", [(r.pattern.id, encode(r)) for r in changes.ranges]
        )
        many("DELETE FROM ranges WHERE id = ?", [(each,) for each in changes.ranges_over])
        if groups:
            self._write_groups(groups)

    def _write_groups(self, changes: GroupChanges) -> None:
        self._many(
            """INSERT INTO groups VALUES (?1, ?2, ?3, ?4) ON CONFLICT (name)
               DO UPDATE SET first_origin = ?2, is_live = ?3, record = ?4""",
            [(g.name, g.first_origin, int(is_live), encode(g)) for g, is_live in changes.groups],
        )
        self._many(
            "REPLACE INTO positions VALUES (?, ?, ?)",
            [(each.group, each.position, each.origin) for each in changes.positions],
        )

    def forget(self, rows: list[JobRow], groups: GroupChanges) -> None:
        ended = self.ended.copy()
        ended.subtract(row.final.state for row in rows if row.final and not row.retried_as)
        ids = [(row.id,) for row in rows]
        empty = [
            (g.name,) for g, is_live in groups.groups if not (is_live or any(g.ended.values()))
        ]

        def write() -> None:
            self._many("DELETE FROM jobs WHERE id = ?", ids)
            for table in ("events", "files", "outputs"):
                self._many(f"DELETE FROM {table} WHERE job = ?", ids)
            self._write_groups(groups)
            for table in ("groups", "positions"):
                self._many(f"DELETE FROM {table} WHERE name = ?", empty)

        self._transact(write, {str(state): count for state, count in ended.items()})
        self.ended = ended

    def has_file(self, name: str) -> bool:
        return bool(self._rows("SELECT 1 FROM files WHERE name = ? LIMIT 1", name))

    def shrink(self) -> Iterator[None]:
        unused = {key for (key,) in self._rows("SELECT id FROM contexts")}
        first = 0
        while unused and (first := self._first_from(first + 1)):
            query = "SELECT DISTINCT context FROM jobs WHERE id BETWEEN ? AND ?"
            unused -= {key for (key,) in self._rows(query, first, first + MAX_SCANNED)}
            first = min(first + MAX_SCANNED, self.last_job)
            yield
        self._contexts.clear()
        if unused:
            delete = partial(self._db.executemany, "DELETE FROM contexts WHERE id = ?")
            self._transact(lambda: delete([(key,) for key in unused]), {})
        while self._rows("PRAGMA freelist_count")[0][0]:
            with self._user_errors():
                self._db.executescript("PRAGMA incremental_vacuum(1000)")
            yield
        self._rows("PRAGMA wal_checkpoint(TRUNCATE)")
