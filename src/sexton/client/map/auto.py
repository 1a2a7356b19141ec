"""`chunksize="auto"`: holds items back, and makes each chunk as large as the last ones allow.

A few jobs for each CPU are kept submitted. Whenever there is room for another, it gets the items
that are there, so a chunk never waits to fill. A chunk that proves too long hands its rest back.
"""

import math
import sys
import threading
import time
from collections import deque
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import islice
from typing import Any

from sexton.client.dask import offered_cpus
from sexton.client.feeders import FeederThread
from sexton.client.map.labels import Arguments
from sexton.client.map.parts import MapParts, Part, outcomes_of
from sexton.client.runner import ConnectedRunner
from sexton.model.jobs import UNIT
from sexton.model.tasks import Call
from sexton.wire.values import ATOMS
from sexton.worker.chunk import Chunk, Columns

_TARGET_S = 0.05
_HAND_BACK_S = 4 * _TARGET_S
_GROWTH = 4
MAX_ITEMS = 50_000
_MAX_CHUNK_BYTES = 1 << 20
_MAX_HELD_BYTES = 64 << 20
_OVERHEAD_BYTES = 100  # of holding an item
_JOBS_PER_CPU = 2
# Automatic pilots are requested only for jobs that wait.
_WAITING_JOBS = 32
_RECOUNT_S = 1.0
# So many first items are submitted as they come, to see whether the input reuses an object.
_WATCHED_ITEMS = 8
_SAMPLE = 4
# A class that hashes its instances by their values does not change them.
_OF_CHANGEABLE: tuple[object, ...] = (None, object.__hash__)

# An item or several, with the index of the first, and their bytes.
_HeldItems = tuple[int, Arguments | Columns, int]


def _bytes_in(value: Any, depth: int = 4) -> int:
    """A quick guess. The pickles of earlier chunks correct it."""
    if type(value) in ATOMS:
        return sys.getsizeof(value)
    try:
        if isinstance(size := getattr(value, "nbytes", None), int):
            return size
        size = sys.getsizeof(value)
        inner = value if isinstance(value, list | tuple | set | dict) else vars(value)
        if depth and inner and not callable(value):
            some = list(islice(inner.values() if isinstance(inner, dict) else inner, _SAMPLE))
            size += sum(_bytes_in(each, depth - 1) for each in some) * len(inner) // len(some)
    except Exception:  # it has no `vars`, or methods of its own that raise
        pass
    return size if isinstance(size, int) else 0


def _part(held: _HeldItems, start: int, stop: int) -> _HeldItems:
    index, block, size = held
    assert isinstance(block, Columns)
    count = len(block)
    return index + start, block.part(start, stop), size * stop // count - size * start // count


def _changeable_in(value: Any, depth: int = 2) -> dict[int, object]:
    """Each by its address. An array counts by that of its data, as it may be a new view."""
    kind = type(value)
    if kind in ATOMS or callable(value) or kind.__module__.startswith("sexton"):
        return {}
    found: dict[int, object] = {}
    if kind is memoryview:
        found[id(value.obj)] = value.obj
    elif kind.__module__ == "numpy" and hasattr(kind, "__len__"):
        found[value.__array_interface__["data"][0]] = value
    elif kind.__hash__ in _OF_CHANGEABLE:
        found[id(value)] = value
    inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    for each in islice(inner.values() if isinstance(inner, dict) else inner, 32 * bool(depth)):
        found |= _changeable_in(each, depth - 1)
    return found


class Chunker(FeederThread):
    def __init__(self, parts: MapParts, expected: int | None, streamed: list[int]) -> None:
        """`streamed` are the places of the arguments that do not come from a container."""
        super().__init__(name="sexton map chunks", daemon=True)
        assert isinstance(parts.runner, ConnectedRunner)
        self._parts, self._runner, self._changed = parts, parts.runner, parts.changed
        self._expected = expected or 0
        self._streamed = streamed
        self._seen: dict[int, object] = {}
        self._is_reused = self._is_released = False
        self._ended = parts.listen()
        self._held: deque[_HeldItems] = deque()
        self._added = self._added_bytes = 0
        self._submitting = threading.Lock()  # for all that follows
        self._settled = self._submitted_bytes = 0  # an item is settled once it cannot come back
        self._may_come_back: dict[int, list[_HeldItems]] = {}
        self._submitted = 0  # and not handed back
        self._live_jobs = 0
        self._size = 1
        self._item_bytes = 1.0
        self._cpus = float(self._runner.cpus)
        self._extra_jobs = 0

    def add(self, item: Arguments, index: int) -> None:
        size = _OVERHEAD_BYTES + sum(map(_bytes_in, item))
        goes_alone = self._may_change(item, index) or size > _MAX_CHUNK_BYTES // 2
        with self._changed:
            self._added += 1
            if not (goes_alone := goes_alone or self.is_stopped):
                self._held.append((index, item, size))
                self._added_bytes += size
                if len(self._held) == 1:
                    self._changed.notify_all()
        if goes_alone:
            with self._submitting:
                self._settled, self._submitted = self._settled + 1, self._submitted + 1
                self._submit((item,), index, math.inf)
        elif self._added_bytes - self._submitted_bytes > _MAX_HELD_BYTES:
            self._cut(may_come_back=False)

    def add_block(self, block: Columns, start: int) -> None:
        """For items that are in memory already."""
        size = block.bytes_if_small()
        with self._changed:
            if size is not None and not self.is_stopped:
                self._held.append((start, block, size))
                self._added, self._added_bytes = self._added + len(block), self._added_bytes + size
                self._changed.notify_all()
                block = Columns([])
        for index, item in enumerate(block, start):
            self.add(item, index)
        while self._held and self._added_bytes - self._submitted_bytes > _MAX_HELD_BYTES:
            self._cut(may_come_back=False)

    def _may_change(self, item: Arguments, index: int) -> bool:
        """Whether the input may write into the item as it makes the next."""
        if self._is_reused or index >= _WATCHED_ITEMS or not self._streamed:
            return self._is_reused
        found = _changeable_in(tuple(item[at] for at in self._streamed), 3)
        self._is_reused = not found.keys().isdisjoint(self._seen)
        self._seen = {} if self._is_reused or index == _WATCHED_ITEMS - 1 else self._seen | found
        return bool(found)

    def _slots(self) -> int:
        return max(1, int(self._cpus * UNIT / self._parts.given.cpus))

    def _cut(self, *, may_come_back: bool) -> None:
        with self._submitting:
            held = self._held
            if not held:
                return
            expected = 0 if self._parts.plan.buffersize else self._expected
            left = max(expected, self._added) - self._submitted
            fair_share = math.ceil(left / (_JOBS_PER_CPU * self._slots()))
            most = min(self._size, fair_share, _MAX_CHUNK_BYTES / self._item_bytes)
            taken, items = self._take(max(1, int(most)))
            start = taken[0][0]
            self._submitted += len(items)
            self._submitted_bytes += sum(size for _, _, size in taken)
            jobs = self._submit(items, start, _HAND_BACK_S if may_come_back else math.inf)
            if may_come_back and jobs < len(items):
                self._may_come_back[start] = taken
            else:
                self._settled += len(items)

    def _take(self, most: int) -> tuple[list[_HeldItems], Chunk]:
        """The first items that it holds, as far as they follow each other."""
        held = self._held
        start, first, size = taken = held.popleft()
        if isinstance(first, Columns):
            if len(first) > most:
                held.appendleft(_part(taken, most, len(first)))
                taken = _part(taken, 0, most)
            assert isinstance(taken[1], Columns)
            return [taken], taken[1]
        singles, items = [taken], [first]
        while len(items) < most and held and held[0][0] == start + len(items):
            item = held[0][1]
            if isinstance(item, Columns) or (size := size + held[0][2]) > _MAX_CHUNK_BYTES:
                break
            singles.append(held.popleft())
            items.append(item)
        return singles, tuple(items)

    def _submit(self, items: Chunk, start: int, limit_s: float) -> int:
        jobs = self._parts.add_chunk(items, start, limit_s)
        self._live_jobs += jobs
        if jobs == 1 and type(task := self._parts.task) is Call:
            size = len(task.arguments) if isinstance(task.arguments, bytes) else task.arguments[1]
            self._item_bytes = size / len(items)
        with self._changed:
            self._changed.notify_all()
        return jobs

    def _on_end(self, part: Part) -> None:
        job, start, size, _ = part
        is_large = job._unloaded is not None
        found = None if is_large and size == 1 else outcomes_of(job, self._parts.plan)
        done = len(found[0]) if found else size
        with self._submitting:
            self._live_jobs -= 1
            if taken := self._may_come_back.pop(start, None):
                is_block = isinstance(taken[0][1], Columns) and done < size
                back = [_part(taken[0], done, size)] if is_block else taken[done:]
                self._held.extendleft(reversed(back))
                self._submitted -= size - done
                self._submitted_bytes -= sum(size for _, _, size in back)
                self._settled += done
            if not found or done < size:
                self._size = 1
            else:
                most = done // 2 if is_large else max(self._size, _GROWTH * done)
                fitting = _TARGET_S * done / max(found[1], 1e-9)
                self._size = max(1, int(min(most, fitting, MAX_ITEMS)))

    def _has_room(self) -> bool:
        most = _JOBS_PER_CPU * self._slots() + self._extra_jobs * (self._size == 1)
        return bool(self._held) and self._live_jobs < most

    def _is_over(self) -> bool:
        has_all = self._parts.total is not None or self._is_released
        return self.is_stopped or (has_all and not self.is_busy())

    def run(self) -> None:
        try:
            self._submit_all()
        except BaseException as error:
            self._parts.cut_short(error)
        finally:
            self.stop()

    def _submit_all(self) -> None:
        counted_at = time.monotonic()
        while not self._is_over():
            with self._changed:
                self._changed.wait_for(
                    lambda: self._ended or self._has_room() or self._is_over(), _RECOUNT_S
                )
            while self._ended:
                self._on_end(self._ended.popleft())
            if self._held and time.monotonic() - counted_at > _RECOUNT_S:
                with suppress(ConnectionError, RuntimeError):  # a submit says so, if it lasts
                    self._cpus = offered_cpus(self._runner.connection)
                counted_at, self._extra_jobs = time.monotonic(), _WAITING_JOBS
            while self._has_room() and not self.is_stopped:
                self._cut(may_come_back=True)
            if not self.is_busy():
                self._runner.feeders.on_idle()
                with self._changed:
                    self._changed.notify_all()

    def is_busy(self) -> bool:
        return self._settled < self._added and not self.is_stopped

    def finish(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.is_busy())

    def release(self) -> None:
        """No more items will be added."""
        with self._changed:
            self._is_released = True
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            if self.is_busy():
                self._parts.cut_short(CancelledError("the map was stopped before its last item"))
            self.is_stopped = True
            self._parts.listeners = [e for e in self._parts.listeners if e is not self._ended]
            self._changed.notify_all()
        self._runner.feeders.remove(self)
