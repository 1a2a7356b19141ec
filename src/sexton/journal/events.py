"""The journal's events. Those of one commit are stored together, in blocks.

A block is a list of entries whose events have consecutive numbers, and its key is the last of
those. Two tables say which blocks are about a job: one for single jobs, and one for ranges. The
events that a journal had in format 1 stay in their rows, and come before all blocks.

Everything here may raise what `schema.user_error` takes.
"""

import sqlite3
from collections.abc import Iterator
from functools import lru_cache

import msgspec

from sexton.journal import schema
from sexton.model import range_events
from sexton.model.jobs import MAX_RANGE
from sexton.model.records import EventRecord

# An event's number, its time and itself.
Numbered = tuple[int, float, EventRecord]

_ENTRIES_IN_A_BLOCK = 200
_CACHED_BLOCKS = 32
_GAP = ""  # the type of an entry that stands for `count` events which were forgotten
_ENTRIES = msgspec.msgpack.Decoder(list[EventRecord])
_BLOCKS_OF_JOBS = f"""
    SELECT block FROM job_blocks WHERE job BETWEEN ?1 AND ?2 UNION
    SELECT block FROM range_blocks WHERE job BETWEEN ?1 - {MAX_RANGE} AND ?2 AND job + count > ?1
    ORDER BY block"""


def _subjects(entries: list[EventRecord]) -> tuple[set[int], set[tuple[int, int]]]:
    """The single jobs that they are about, and the ranges."""
    singles = {each.job for each in entries if each.count == 1 and each.job}
    return singles, {(each.job, each.count) for each in entries if each.count > 1 and each.job}


class EventTable:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._block = lru_cache(_CACHED_BLOCKS)(self._read_block)

    def _read_block(self, key: int) -> tuple[float, list[tuple[int, EventRecord]]]:
        """Its time, and its entries, each with the number of its first event."""
        query = "SELECT seq, time, record FROM event_blocks WHERE last_seq = ?"
        seq, time, record = self._db.execute(query, (key,)).fetchone() or (0, 0.0, None)
        entries = []
        for entry in schema.decode(record, _ENTRIES):
            entries.append((seq, entry))
            seq += range_events.size(entry)
        return time, entries

    def _old(self, condition: str, *values: int) -> Iterator[Numbered]:
        rows = self._db.execute(f"SELECT * FROM events WHERE {condition}", values)
        for seq, time, kind, job, attempt, node, detail in rows:
            detail = msgspec.json.decode(detail or "null")
            yield seq, time, EventRecord(kind, job, attempt, node, detail)

    def _in_block(self, key: int, after: int, last: int, step: int) -> Iterator[Numbered]:
        time, entries = self._block(key)
        for seq, entry in entries[::step]:
            if entry.count == 1:
                if after < seq <= last and entry.type != _GAP:
                    yield seq, time, entry
            elif entry.type != _GAP:
                end = min(last + 1, seq + range_events.size(entry))
                for number in range(max(after + 1, seq), end)[::step]:
                    yield number, time, range_events.event_at(entry, number - seq)

    def between(self, after: int, last: int) -> Iterator[Numbered]:
        yield from self._old("seq > ? AND seq <= ? ORDER BY seq", after, last)
        query = "SELECT last_seq FROM event_blocks WHERE last_seq > ? ORDER BY last_seq LIMIT 1"
        while after < last and (found := self._db.execute(query, (after,)).fetchone()):
            yield from self._in_block(found[0], after, last, 1)
            after = found[0]

    def newest_first(self, after: int, last: int) -> Iterator[Numbered]:
        query = "SELECT last_seq FROM event_blocks WHERE last_seq > ? AND seq <= ? ORDER BY 1 DESC"
        for (key,) in self._db.execute(query, (after, last)).fetchall():
            yield from self._in_block(key, after, last, -1)
        yield from self._old("seq > ? AND seq <= ? ORDER BY seq DESC", after, last)

    def of_job(self, job: int, after: int = 0) -> Iterator[Numbered]:
        yield from self._old("job = ? AND seq > ? ORDER BY seq", job, after)
        for (key,) in self._db.execute(_BLOCKS_OF_JOBS, (job, job)).fetchall():
            time, entries = self._block(key) if key > after else (0.0, [])
            for seq, entry in [each for each in entries if each[1].job == job or each[1].count > 1]:
                for place in range_events.places_of(entry, job):
                    if seq + place > after:
                        yield seq + place, time, range_events.event_at(entry, place)

    def append(self, seq: int, time: float, entries: list[EventRecord]) -> None:
        """`seq` is the number of the first event."""
        for at in range(0, len(entries), _ENTRIES_IN_A_BLOCK):
            seq = self._insert(seq, time, entries[at : at + _ENTRIES_IN_A_BLOCK]) + 1

    def _insert(self, seq: int, time: float, entries: list[EventRecord]) -> int:
        db, key = self._db, seq + len(entries) - 1
        key += sum([range_events.size(each) - 1 for each in entries if each.count > 1])
        row = key, seq, time, schema.encode(entries)
        db.execute("INSERT INTO event_blocks VALUES (?, ?, ?, ?)", row)
        singles, ranges = _subjects(entries)
        schema.insert(db, "job_blocks", "(?, ?)", [(job, key) for job in singles])
        schema.insert(db, "range_blocks", "(?, ?, ?)", [(*each, key) for each in ranges])
        return key

    def remove(self, jobs: set[int], spans: list[tuple[int, int]]) -> None:
        """The events of these jobs, whose ids make these spans. Others keep their numbers."""
        db = self._db
        db.executemany("DELETE FROM events WHERE job BETWEEN ? AND ?", spans)
        for key in {key for span in spans for (key,) in db.execute(_BLOCKS_OF_JOBS, span)}:
            time, numbered = self._read_block(key)
            singles, ranges = _subjects(entries := [entry for _, entry in numbered])
            db.execute("DELETE FROM event_blocks WHERE last_seq = ?", (key,))
            query = "DELETE FROM job_blocks WHERE job = ? AND block = ?"
            db.executemany(query, [(job, key) for job in singles])
            query = "DELETE FROM range_blocks WHERE job = ? AND count = ? AND block = ?"
            db.executemany(query, [(*each, key) for each in ranges])
            kept = _without(entries, jobs)
            if any(each.type != _GAP for each in kept):
                self._insert(numbered[0][0], time, kept)
        self._block.cache_clear()


def _without(entries: list[EventRecord], jobs: set[int]) -> list[EventRecord]:
    kept: list[EventRecord] = []
    for entry in entries:
        own = range(entry.job, entry.job + entry.count) if entry.job else range(0)
        is_mixed = not (jobs.isdisjoint(own) or jobs.issuperset(own))
        for each in range_events.expand(entry) if is_mixed else (entry,):
            if each.job not in jobs and each.type != _GAP:
                kept.append(each)
            else:
                before = kept.pop().count if kept and kept[-1].type == _GAP else 0
                kept.append(EventRecord(_GAP, count=before + range_events.size(each)))
    return kept
