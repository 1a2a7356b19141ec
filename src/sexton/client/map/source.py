"""Reads a map's input in the thread that asks for it, and passes it on as items or as chunks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import count, islice, repeat
from typing import Any, Protocol

from sexton.client.map.labels import Arguments
from sexton.client.map.parts import MapParts
from sexton.worker.chunk import Columns

Iterables = tuple[Iterable[Any], ...]
# Takes an item or a chunk, and the index at which that starts.
ItemSink = Callable[[Any, int], object]


def is_in_memory(iterable: Iterable[Any]) -> bool:
    """A container, or an iterator over one. Reading it waits for nothing."""
    kind = type(iterable)
    is_builtin_iterator = kind.__module__ == "builtins" and hasattr(kind, "__length_hint__")
    return isinstance(iterable, Sized) or is_builtin_iterator or kind in (count, repeat)


def is_built_in(iterable: Iterable[Any]) -> bool:
    """Reading it runs none of the user's code, so no item changes as the next is read."""
    kind = type(iterable)
    is_known = kind.__module__ in ("builtins", "itertools", "array") or kind is deque
    return is_known and is_in_memory(iterable) and kind.__name__ not in ("iterator", "reversed")


def length(iterables: tuple[Iterable[Any], ...]) -> int | None:
    """How many items there will be, if that can be told."""
    try:
        return min(len(each) for each in iterables if type(each) not in (count, repeat))  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return None


class BulkSource:
    """Passes on all of a built-in input at once, so many items at a time."""

    def __init__(self, iterables: Iterables, parts: MapParts, sink: ItemSink, size: int) -> None:
        self._iterables, self._parts, self._sink, self._size = iterables, parts, sink, size

    def read(self, limit: int | None) -> None:
        iterators, self._iterables, count = list(map(iter, self._iterables)), (), 0
        if len(iterators) == 1:
            blocks = ([list(islice(iterators[0], self._size))] for _ in repeat(None))
        else:  # which may be the same iterator twice
            items = zip(*iterators, strict=False)
            blocks = (
                list(map(list, zip(*islice(items, self._size), strict=True))) for _ in repeat(None)
            )
        for columns in blocks:
            if not (block := Columns(columns)):
                break
            self._sink(block, count)
            count += len(block)
        self._parts.end_input(count)

    def wait_for(self, is_ready: Callable[[], object], timeout_s: float | None) -> bool:
        with self._parts.changed:
            return bool(self._parts.changed.wait_for(is_ready, timeout_s))

    def stop(self) -> None:
        """It has read all by then."""

    release = stop


class Input(Protocol):
    def read(self, limit: int | None) -> None:
        """Has `limit` more items or chunks submitted, or all. Raises the input's own exception."""

    def wait_for(self, is_ready: Callable[[], object], timeout_s: float | None) -> bool:
        """Waits for a change in the map's parts."""

    def stop(self) -> None: ...

    def release(self) -> None:
        """Nobody will call `read` again."""


class Source:
    def __init__(self, items: Iterator[Arguments], parts: MapParts, sink: ItemSink) -> None:
        self.items = items
        self.sink = sink
        self.count = 0  # of the items that it has passed on
        self._parts = parts
        size = parts.plan.chunksize
        self._chunksize = 1 if size == "auto" else size

    def read(self, limit: int | None) -> None:
        parts = self._parts
        if parts.total is None and not parts.is_cut_short and not self.pass_on(limit):
            parts.end_input(self.count)

    def pass_on(self, limit: int | None) -> bool:
        """Returns False if the input has ended."""
        size, sink, first = self._chunksize, self.sink, self.count
        if size == 1:
            for item in islice(self.items, limit):
                sink(item, self.count)
                self.count += 1
        else:
            for chunk in islice(iter(lambda: tuple(islice(self.items, size)), ()), limit):
                sink(chunk, self.count)
                self.count += len(chunk)
        if limit is not None and self.count - first == limit * size:
            return True
        self.items = iter(())  # `zip` would hold on to an item
        return False

    def wait_for(self, is_ready: Callable[[], object], timeout_s: float | None) -> bool:
        with self._parts.changed:
            return bool(self._parts.changed.wait_for(is_ready, timeout_s))

    def stop(self) -> None:
        """It reads only when it is asked to."""

    release = stop
