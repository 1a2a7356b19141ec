"""The journal's SQLite in memory, and a spool in a list. Both outlive their process, and fill."""

import sqlite3
from functools import cache

import msgspec

from sexton.agent.spool import SpoolRecord
from sexton.journal import schema
from sexton.journal.writer import JournalWriter
from sexton.store.value_store import PersistentValueStore
from simulator.ranges import single_reports

_RECORDS = msgspec.msgpack.Decoder(list[SpoolRecord])


@cache
def _empty_journal():
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.execute("PRAGMA page_size = 1024")  # a transaction copies each page that it changes
    db.executescript(schema._SCHEMA)
    return db


class Database:
    """Stands in for the journal's connection."""

    def __init__(self):
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        _empty_journal().backup(self.db)
        self.executemany = self.db.executemany
        self.room = "plenty"  # or "reserve", which is enough to commit, or "none"

    def __getattr__(self, name):
        return getattr(self.db, name)

    def execute(self, statement, values=()):
        if statement == "COMMIT" and self.room == "none":
            error = sqlite3.OperationalError("database or disk is full")
            error.sqlite_errorcode = sqlite3.SQLITE_FULL
            raise error
        return self.db.execute(statement, values)


class SimulatedJournal(JournalWriter):
    def __init__(self, disk, step=lambda what: None, on_commit=lambda changes: None):
        self._disk, self._step, self._on_commit = disk, step, on_commit
        super().__init__("simulated", lambda: 0.0)

    def _open(self):
        schema._never_closed.append(self._disk)  # as `connect` does; `snapshot` takes it out
        return self._disk

    def _note_commits(self, commits):
        pass

    def renew_reserve(self):
        self.is_disk_full = self._disk.room != "plenty"

    def _give_up_reserve(self):
        self.is_disk_full = True

    def commit(self, last_job, events, finals, groups, changes):
        batch = changes()
        self._step("before a commit")
        super().commit(last_job, events, finals, groups, lambda: batch)
        self._on_commit(batch)
        self._step("after a commit")


class SimulatedStore(PersistentValueStore):
    """Large values have names here, but no contents."""

    def __init__(self):
        super().__init__("/nonexistent", "/nonexistent")

    def receive(self, outcome, cwd, job, context):
        return ""

    def keep(self, files):
        pass

    def discard_after_commit(self, outcome):
        pass


class Transfers:
    """Stands in for both sides' fetching of files, which takes time, and can fail."""

    def __init__(self, party, may_fail=False):
        self._party, self._may_fail = party, may_fail

    def fetch(self, files, then):
        world = self._party.world
        if files:
            error = "cut short" if self._may_fail and world.mishap(0.1) else ""
            self._party.later(world.random.choice([0.002, 0.05, 1.5]), then, error)
        else:
            then("")

    get = fetch

    def release(self, files):
        pass

    def cut_short(self, outcome):
        pass

    def close(self):
        pass


class Spool:
    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.party = None  # the agent that has it
        self.full = False
        self.frames = []

    def read(self):
        return [record for frame in self.frames for record in _RECORDS.decode(frame)]

    def cut(self):
        """Returns the records that are lost."""
        before = self.read()
        del self.frames[self.world.random.randint(0, len(self.frames)) :]
        return before[len(self.read()) :]

    def append(self, records, everything):
        if not records:
            return
        if self.full:
            self.world.note("spool write failed", self.party.name)
            self.world.check("unspooled", list(single_reports(records)))
            raise OSError("the disk is full")
        self.party.step("before a spool write")
        if self.world.chance(0.1):
            self.frames = [msgspec.msgpack.encode(everything())]
        else:
            self.frames.append(msgspec.msgpack.encode(records))
        self.world.check("spooled", list(single_reports(records)))
        self.party.step("after a spool write")
