"""Reads an iterator on a thread, since no read can be known beforehand not to block.

The caller waits meanwhile, so it cannot change or close anything under the input. Only when the
input has proved slow does the caller go on, unless its code is about to do just that. The thread
pickles each item before it reads the next, so the input may reuse a buffer.
"""

import contextvars
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from sexton.client.feeders import FeederThread
from sexton.client.map.labels import Arguments
from sexton.client.map.parts import MapParts
from sexton.client.map.source import Source
from sexton.client.map.ties import Reach
from sexton.worker.chunk import add_note

# An input is slow once it has fallen this far behind a pace of one item in `_QUICK_READ_S`.
_PATIENCE_S = 0.1
_QUICK_READ_S = 0.0005
_LATE_NOTE = (
    "Raised by the map's input, which was slow, and so was still being read after map() had "
    "returned. To have it read first, pass list(...) of it."
)


class Reader(FeederThread):
    def __init__(self, source: Source, parts: MapParts, reach: Reach, *, is_inline: bool) -> None:
        super().__init__(name="sexton map input", daemon=True)
        self._source = source
        self._sink = source.sink
        self._parts = parts
        self._changed = parts.changed
        self._reach: Reach | None = reach  # until the caller's code has been looked at
        self._is_inline = is_inline
        self._variables = contextvars.copy_context()
        self._room: float = 0  # how many more items or chunks it is to read
        self._behind_s = 0.0
        self._reading_since: float | None = None
        self._must_wait = False  # the caller must, however slow the input is
        self._is_awaited = self._is_released = self._is_over = False
        self._error: BaseException | None = None  # for the caller that waits in `read`
        self._late_error: BaseException | None = None  # which came after that
        self._call: tuple[Any, int] | None = None  # for an inline pool to run
        self._has_called = threading.Event()

    def read(self, limit: int | None) -> None:
        with self._changed:
            was_over, self._is_awaited = self._is_over, True
            self._room += math.inf if limit is None else limit
            self._changed.notify_all()
        if was_over:  # its pool has ended, which only matters if there is another item
            self._source.sink = self._sink
            self._source.read(limit)
            return
        try:
            self._wait_while_quick()
        except BaseException:
            self.stop()
            raise
        with self._changed:
            self._is_awaited = False
        try:
            if self._error:
                raise self._error
        finally:
            self._error = None
        if limit is None and self.is_busy():
            self._parts.pin_context()

    def _wait_while_quick(self) -> None:
        while not self.wait_for(self._is_idle, None if self._must_wait else self._patience_s()):
            if self._patience_s() > 0:
                continue
            if reach := self._reach:
                from sexton.client.map import caller

                self._reach, self._must_wait = None, caller.will_disturb(reach)
            if not self._must_wait:
                return

    def _patience_s(self) -> float:
        since = self._reading_since
        return _PATIENCE_S - self._behind_s - (time.monotonic() - since if since else 0)

    def wait_for(self, is_ready: Callable[[], object], timeout_s: float | None) -> bool:
        """An inline pool's calls run here, as they belong in the caller's thread."""
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        while True:
            with self._changed:
                left_s = None if deadline is None else deadline - time.monotonic()
                self._changed.wait_for(lambda: self._call or is_ready(), left_s)
                if (ready := bool(is_ready())) or not (call := self._call):
                    return ready
                self._call = None
            self._run_call(*call)
            if deadline is not None and time.monotonic() >= deadline:
                return bool(is_ready())

    def _run_call(self, unit: Any, start: int) -> None:
        try:
            self._sink(unit, start)
        except BaseException:
            self.stop()
            raise
        finally:
            self._has_called.set()

    def _leave_to_caller(self, unit: Any, start: int) -> None:
        with self._changed:
            if self.is_stopped:
                return
            self._has_called.clear()
            self._call = unit, start
            self._changed.notify_all()
        self._has_called.wait()

    def is_busy(self) -> bool:
        return self._room > 0 and not (self._is_over or self.is_stopped)

    def _is_idle(self) -> bool:
        return not self.is_busy()

    def finish(self) -> None:
        self.wait_for(self._is_idle, None)

    def stop(self) -> None:
        with self._changed:
            if self.is_busy():
                why = f"the map was stopped at item {self._source.count} of its input"
                self._parts.cut_short(CancelledError(why))
            self.is_stopped = self._is_over = True
            self._call = None
            self._has_called.set()
            self._changed.notify_all()
        self._parts.runner.feeders.remove(self)

    def release(self) -> None:
        with self._changed:
            self._is_released = True
            self._changed.notify_all()
        self._report()

    def _report(self) -> None:
        """Nobody will get the exception from the results any more."""
        with self._changed:
            error, self._late_error = self._late_error, None
        if error is not None and error is self._parts.failure:  # or else it has been raised
            arguments = type(error), error, error.__traceback__, self
            threading.excepthook(threading.ExceptHookArgs(arguments))

    def run(self) -> None:
        # While this frame holds it, the exit does not close it, which aborts during a read.
        _stdin = sys.stdin
        try:
            self._variables.run(self._read_as_asked)
        except BaseException as error:
            self._on_error(error)
        finally:
            with self._changed:
                self._is_over = True
                self._changed.notify_all()
            self._parts.runner.feeders.remove(self)

    def _read_as_asked(self) -> None:
        source, changed = self._source, self._changed
        source.items = self._timed(source.items)
        if self._is_inline:
            source.sink = self._leave_to_caller
        while True:
            with changed:
                changed.wait_for(lambda: self._room or self._is_released or self.is_stopped)
                if not self.is_busy():
                    return
            has_more = source.pass_on(None if self._room == math.inf else 1)
            with changed:
                if not has_more:
                    self._parts.end_input(source.count)
                    return
                self._room -= 1
                changed.notify_all()
            if not self._room:
                self._parts.runner.feeders.on_idle()

    def _timed(self, items: Iterator[Arguments]) -> Iterator[Arguments]:
        while True:
            if not self._is_awaited:  # the last item's job may be what the caller waits for
                with self._changed:
                    self._changed.notify_all()
            self._end_if_stopped()
            began = self._reading_since = time.monotonic()
            item = next(items, None)
            behind_s = self._behind_s + time.monotonic() - began - _QUICK_READ_S
            self._reading_since, self._behind_s = None, min(max(0, behind_s), _PATIENCE_S)
            self._end_if_stopped()
            if item is None:
                return
            yield item

    def _end_if_stopped(self) -> None:
        if self.is_stopped and threading.current_thread() is self:
            raise CancelledError

    def _on_error(self, error: BaseException) -> None:
        is_the_inputs = self._reading_since is not None
        with self._changed:
            if self.is_stopped:
                return
            if self._is_awaited:
                self._error = error
                self._parts.end_input(self._source.count)
                return
            if is_the_inputs:
                add_note(error, _LATE_NOTE)
            self._late_error = error
            self._parts.end_input(self._source.count, error)
        if self._is_released:
            self._report()
