"""What `Pool.events` returns."""

from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any

# A reader that falls this far behind gets an error, and no more.
MAX_UNREAD = 1_000_000


class Events(Iterator[dict[str, Any]]):
    def __init__(self) -> None:
        self._queue: SimpleQueue[dict[str, Any] | Exception] = SimpleQueue()
        self._full = False

    def add(self, events: list[dict[str, Any]]) -> None:
        if not self._full and self._queue.qsize() > MAX_UNREAD:
            self._full = True
            self._queue.put(OverflowError(f"more than {MAX_UNREAD:,} events were left unread"))
        for event in () if self._full else events:
            self._queue.put(event)

    def end(self) -> None:
        self._queue.put(StopIteration())

    def __next__(self) -> dict[str, Any]:
        event = self._queue.get()
        if isinstance(event, Exception):
            self.end()
            raise event
        return event
