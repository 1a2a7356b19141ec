"""Counts a map's items as their jobs end, on a thread, and keeps a display up to date."""

import atexit
import contextvars
import os
import threading
import time
from contextlib import suppress

from sexton.client.map import displays
from sexton.client.map.parts import MapParts, Part, outcomes_of
from sexton.client.progress import Counts
from sexton.worker.chunk import Failed

_TICK_S = 0.1
# How long a full bar waits for the last results to be taken, so as to come after what they print.
_LINGER_S = 1.0

_open: dict["MapProgress", None] = {}


class MapProgress:
    def __init__(self, parts: MapParts, expected: int | None) -> None:
        self.has_consumer = False
        self._parts = parts
        self._expected = expected
        self._news = parts.listen()
        self._ended = self._failed = 0
        self._began = time.monotonic()
        self._full_at: float | None = None
        self._lock = threading.RLock()
        self._is_closed = threading.Event()
        self._display = displays.choose(parts.given.name or parts.name)
        _open[self] = None
        self._show()
        # A notebook knows by a context variable which cell is running.
        run = contextvars.copy_context().run
        thread = threading.Thread(target=run, args=[self._run], name="sexton map bar", daemon=True)
        with suppress(RuntimeError):  # without a thread, only the end is shown
            thread.start()

    def _count(self, part: Part) -> None:
        job, _, size, _ = part
        plan, is_done = self._parts.plan, job.state == "done"
        # Reading a large result would load it before its time.
        must_read = size > 1 and (plan.chunksize == "auto" or not is_done)
        if must_read and plan.keeps_items_apart and (found := outcomes_of(job, plan)):
            self._ended += len(found[0])
            self._failed += list(map(type, found[0])).count(Failed)
        else:
            self._ended += size
            self._failed += 0 if is_done else size if plan.return_exceptions else 1

    def _counts(self) -> Counts:
        while self._news:
            self._count(self._news.popleft())
        total = self._expected if self._parts.total is None else self._parts.total
        if self._ended == self._parts.total and self._full_at is None:
            self._full_at = time.monotonic()
        elapsed_s = (self._full_at or time.monotonic()) - self._began
        return Counts(self._ended, self._failed, total, elapsed_s)

    def _show(self) -> None:
        with self._lock, suppress(OSError, ValueError):  # stderr may be closed, or gone
            if not self._is_closed.is_set():
                self._display.show(self._counts())

    def _run(self) -> None:
        while not self._is_closed.wait(_TICK_S):
            self._show()
            linger_s = _LINGER_S * self.has_consumer
            has_lingered = self._full_at and time.monotonic() >= self._full_at + linger_s
            if has_lingered or self._parts.is_cut_short:
                self.close()

    def close(self) -> None:
        with self._lock, suppress(OSError, ValueError):
            if self in _open:
                del _open[self]
                self._is_closed.set()
                self._parts.listeners = [e for e in self._parts.listeners if e is not self._news]
                self._display.close(self._counts())


@atexit.register
def _close_all() -> None:
    for progress in _open.copy():
        progress.close()


os.register_at_fork(after_in_child=_open.clear)
