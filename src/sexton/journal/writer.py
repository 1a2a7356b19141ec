"""Writes the journal, in one transaction for each batch.

A reserve of disk space is held in a file, and given up when the disk fills, so that there is still
room to record a kill or a `forget`.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import structs

from sexton.journal import migrations, schema
from sexton.journal.interface import JobRow, Journal
from sexton.journal.reader import MAX_SCANNED, JournalReader
from sexton.journal.schema import encode
from sexton.model.groups import merged
from sexton.model.jobs import Final, Value
from sexton.model.records import Changes, GroupChanges, JobRecord
from sexton.model.tasks import Call, inputs

_RESERVE_BYTES = 4 << 20
# The pickle of a function that is longer than this is stored once for the jobs that share it.
_SHORT_FUNCTION_BYTES = 64
_MAX_KNOWN_FUNCTIONS = 64


class JournalWriter(JournalReader, Journal):
    def __init__(self, path: str, clock: Callable[[], float] = time.time) -> None:
        super().__init__(path)
        self._clock = clock
        self._functions: dict[Value, int] = {}  # some that are stored, with their keys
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
                self._functions.clear()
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
        for final in finals:
            ended[final.state] += final.count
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

    def _job_row(self, job: JobRecord) -> tuple[Any, ...]:
        """sqlite3 looks for an adapter for None, which takes as long as the insert."""
        spec, task, function = job.spec, job.spec.task, 0
        if type(task) is Call and len(task.function) > _SHORT_FUNCTION_BYTES:
            if not (function := self._functions.get(task.function, 0)):
                if len(self._functions) >= _MAX_KNOWN_FUNCTIONS:
                    self._functions.clear()
                function = self._functions[task.function] = job.id
                row = job.id, encode(task.function)
                self._db.execute("INSERT INTO functions VALUES (?, ?)", row)
            spec = structs.replace(spec, task=structs.replace(task, function=b""))
        options = spec.options
        return (
            job.id, job.name, options.key or "", job.owner, job.serial, job.context.id,
            encode(spec), options.group or "", job.position, job.params or "", job.origin, function,
        )  # fmt: skip

    def _write_jobs(self, jobs: list[JobRecord], finals: list[Final]) -> None:
        schema.insert(
            self._db,
            "jobs",
            "(?, NULL, ?, nullif(?, ''), ?, ?, ?, NULL, NULL, ?, "
            "nullif(?, ''), nullif(?, 0), nullif(?, ''), nullif(?, 0), nullif(?, 0))",
            list(map(self._job_row, jobs)),
        )
        self._many(
            "UPDATE jobs SET state = ?, record = ? WHERE id = ?",
            [(final.state, encode(final), final.job) for final in finals if final.count == 1],
        )
        needed = ((job.id, inputs(job.spec.task, job.context, job.spec.options)) for job in jobs)
        files = [(job_id, name) for job_id, some in needed for name, _ in some]
        files += [(final.job, name) for final in finals for name, _ in final.outcome.files()]
        self._many("REPLACE INTO files VALUES (?, ?)", files)

    def _take_out_of_ranges(self, ids: Collection[int], unwanted: set[int]) -> None:
        """Gives ordinary rows to these jobs, which have ended, and to the others of their parts."""
        taken = self._call_ranges.take_out(ids, unwanted)
        self._write_jobs([job for job, _ in taken], [final for _, final in taken])

    def _write(self, changes: Changes, groups: GroupChanges | None) -> None:
        many = self._many
        fresh = {job.context.id: job.context for job in (*changes.jobs, *changes.call_ranges)}
        fresh = {key: context for key, context in fresh.items() if key not in self._contexts}
        many("REPLACE INTO contexts VALUES (?, ?)", [(k, encode(v)) for k, v in fresh.items()])
        self._contexts = fresh or self._contexts
        for record in changes.call_ranges:
            self._call_ranges.add(record)
        if changes.range_parts:
            self._call_ranges.save(changes.range_parts)
        if of_ranges := [final for final in changes.finals if final.count > 1]:
            self._call_ranges.end(of_ranges)
        self._write_jobs(changes.jobs, changes.finals)
        many(
            "UPDATE jobs SET record = ? WHERE id = ?",
            [(encode(counts), job_id) for job_id, counts in changes.attempt_counts],
        )
        files = [(old.job, name) for old in changes.outputs for name, _ in old.outcome.files()]
        many("REPLACE INTO files VALUES (?, ?)", files)
        many("REPLACE INTO attempts VALUES (?, ?)", [(a.id, encode(a)) for a in changes.attempts])
        many("DELETE FROM attempts WHERE id = ?", [(each,) for each in changes.attempts_over])
        many("REPLACE INTO nodes VALUES (?, ?)", [(n.info.name, encode(n)) for n in changes.nodes])
        many("DELETE FROM nodes WHERE name = ?", [(name,) for name in changes.nodes_over])
        many("REPLACE INTO pilots VALUES (?, ?)", [(p.id, encode(p)) for p in changes.pilots])
        many("DELETE FROM pilots WHERE id = ?", [(each,) for each in changes.pilots_over])
        self._events.append(self.last_event + 1, self._clock(), changes.entries)
        if changes.replacements:
            self._take_out_of_ranges([each.job for each in changes.replacements], set())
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
        ids = {row.id for row in rows}
        spans = merged((each, each) for each in ids)
        empty = [
            (g.name,) for g, is_live in groups.groups if not (is_live or any(g.ended.values()))
        ]

        def write() -> None:
            self._take_out_of_ranges(ids, ids)
            self._events.remove(ids, spans)
            self._many("DELETE FROM jobs WHERE id BETWEEN ? AND ?", spans)
            for table in ("files", "outputs"):
                self._many(f"DELETE FROM {table} WHERE job BETWEEN ? AND ?", spans)
            for span in spans:
                self._call_ranges.remove_unused(*span)
            self._write_groups(groups)
            for table in ("groups", "positions"):
                self._many(f"DELETE FROM {table} WHERE name = ?", empty)

        self._transact(write, {str(state): count for state, count in ended.items()})
        self.ended = ended

    def has_file(self, name: str) -> bool:
        return bool(self._rows("SELECT 1 FROM files WHERE name = ? LIMIT 1", name))

    def _of_ranges(self) -> set[int]:
        """The contexts that ranges use."""
        with self._user_errors():
            return self._call_ranges.contexts()

    def shrink(self) -> Iterator[None]:
        self._functions.clear()  # or a job that leaves its range might use one that is to go
        contexts = {key for (key,) in self._rows("SELECT id FROM contexts")} - self._of_ranges()
        functions = {key for (key,) in self._rows("SELECT id FROM functions")}
        first = 0
        while (contexts or functions) and (first := self._first_from(first + 1)):
            query = "SELECT DISTINCT context, function FROM jobs WHERE id BETWEEN ? AND ?"
            for context, function in self._rows(query, first, first + MAX_SCANNED):
                contexts.discard(context)
                functions.discard(function)
            first = min(first + MAX_SCANNED, self.last_job)
            yield
        self._contexts.clear()
        for table, unused in (("contexts", contexts - self._of_ranges()), ("functions", functions)):
            if keys := [(key,) for key in unused]:
                self._transact(partial(self._many, f"DELETE FROM {table} WHERE id = ?", keys), {})
        while self._rows("PRAGMA freelist_count")[0][0]:
            with self._user_errors():
                self._db.executescript("PRAGMA incremental_vacuum(1000)")
            yield
        self._rows("PRAGMA wal_checkpoint(TRUNCATE)")
