"""Reads a run's input and submits it, on a thread of its own, a bounded way ahead of the output."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from itertools import islice
from queue import SimpleQueue

from sexton.cli.inputs import InputError, Item, Plan
from sexton.client.run import CommandPool, start_thread

# A pipe that ends this soon after its first value has only that one, so the job's output streams.
_SINGLE_S = 0.05


class Feeder:
    def __init__(
        self,
        plan: Plan,
        pool: CommandPool,
        at_once: int,
        ahead: int,
        first: int,
        wake: Callable[[], None],
    ) -> None:
        """The `first` so many inputs are sent together."""
        self._plan = plan
        self._pool = pool
        self._wake = wake
        self._lock = threading.RLock()
        self._window = at_once + ahead
        self._first = min(first, self._window)
        self._stride = 1 + ahead // 4  # woken this seldom, it submits in batches
        self._freed = 0
        self._room: SimpleQueue[None] = SimpleQueue()
        self.total = plan.total
        self.submitted = 0
        self.single: Item | None = None
        self.finished = False  # nothing more will be submitted
        self.error: Exception | None = None
        start_thread(self._feed)

    def make_room(self) -> None:
        self._freed += 1
        if self._freed % self._stride == 0:
            self._room.put(None)

    def stop(self) -> None:
        with self._lock:
            self.finished = True

    def _feed(self) -> None:
        try:
            items = self._items()
            with self._pool.together():
                if not all(map(self._submit, islice(items, self._first))):
                    return
            if all(map(self._submit, items)):
                self.total = self.submitted
        except (InputError, ValueError, RuntimeError, OSError) as error:
            self.error = error
        finally:
            self.finished = True
            self._wake()

    def _submit(self, item: Item) -> bool:
        """Returns False once it has been stopped."""
        while self.submitted - self._freed >= self._window:
            self._room.get()
        with self._lock:
            if self.finished:
                return False
            self._pool.submit(item, stream=bool(self.single))
            self.submitted += 1
        return True

    def _items(self) -> Iterator[Item]:
        items = self._plan.items
        first = next(items, None)
        if first is None:
            return
        if self._plan.total is not None:
            self.single = first if self._plan.total == 1 else None
            yield first
        else:
            second: Future[Item | None] = Future()
            start_thread(_peek, items, second)
            if wait([second], _SINGLE_S).done and not second.exception() and not second.result():
                self.single = first
            yield first
            yield from filter(None, [second.result()])
        yield from items


def _peek(items: Iterator[Item], second: "Future[Item | None]") -> None:
    try:
        second.set_result(next(items, None))
    except Exception as error:
        second.set_exception(error)
