"""The event loop of controllers and agents.

A turn reads all that is ready, fires the timers that are due, and then runs what those asked to
have run `soon`. That last step is where a whole batch is placed and written at once. asyncio
would do as well, but importing it takes longer than all the rest of a pool's start.
"""

import heapq
import itertools
import os
import selectors
import signal
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from sexton.contain import shortage
from sexton.contain.clock import boot_time
from sexton.contain.process import Process, is_alive, open_handle
from sexton.contain.startup import signal_pipe

T = TypeVar("T")
Callback = Callable[[], object]
_POLL_S = 0.25
_MAX_THREADS = 8
_MAX_SLEEP_S = 86400.0  # the system calls take no more than a few weeks


class Loop:
    boot_time = staticmethod(boot_time)

    def __init__(self) -> None:
        self._selector = shortage.retry(selectors.DefaultSelector)
        self._soon = OrderedDict[Callback, None]()  # a dict is slow to give up its first of many
        self._timers: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._on_signal: dict[int, Callback] = {}
        self.caught: set[int] = set()  # signals so far, also those whose callbacks are yet to run
        self._running = True
        self._from_threads: deque[Callback] = deque()
        self._for_threads: deque[tuple[Callable[[], Any], Callable[[Any], None]]] = deque()
        self._threads = 0
        read_end, self._thread_pipe = shortage.retry(os.pipe)
        self.watch(read_end, lambda: self._on_threads_done(os.read(read_end, 4096)))
        self._woke_at = self._shortest_turn_s = 0.0
        self.time: Callable[[], float] = time.monotonic  # of the timers

    def watch(self, fd: int, readable: Callback | None, writable: Callback | None = None) -> None:
        """Replaces the descriptor's callbacks. With none, it is forgotten."""
        events = selectors.EVENT_READ * bool(readable) + selectors.EVENT_WRITE * bool(writable)
        if fd not in self._selector.get_map():
            if events:
                shortage.retry(self._selector.register, fd, events, (readable, writable))
        elif events:
            self._selector.modify(fd, events, (readable, writable))
        else:
            self._selector.unregister(fd)

    def soon(self, callback: Callback) -> None:
        """Runs the callback before the loop next waits; once, however often it is asked."""
        self._soon[callback] = None

    def cancel_soon(self, callback: Callback) -> None:
        self._soon.pop(callback, None)

    def stretch(self, turn_s: float) -> None:
        """Lets this turn last at least so long, so that the next one finds a larger batch."""
        self._shortest_turn_s = turn_s

    def in_thread(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        """For what may block for a while. `work` must not raise. `then` runs on the loop."""
        self._for_threads.append((work, then))
        self.soon(self._start_threads)

    def _start_threads(self) -> None:
        import threading

        while self._for_threads and self._threads < _MAX_THREADS:
            try:
                threading.Thread(target=self._work, args=self._for_threads[0], daemon=True).start()
            except RuntimeError:  # the limit on processes is reached
                if self._threads:
                    return  # the end of one of those makes room
                self._work(*self._for_threads[0])  # to be late beats waiting for good
            self._for_threads.popleft()
            self._threads += 1

    def _work(self, work: Callable[[], T], then: Callable[[T], None]) -> None:
        self._from_threads.append(partial(then, work()))
        shortage.retry(os.write, self._thread_pipe, b".")

    def _on_threads_done(self, one_byte_each: bytes) -> None:
        self._threads -= len(one_byte_each)
        for _ in one_byte_each:
            self._from_threads.popleft()()
        self._start_threads()

    def on_signal(self, signum: int, callback: Callback) -> None:
        if not self._on_signal:
            wakeup, _ = signal_pipe()
            self.watch(wakeup, lambda: self._signalled(os.read(wakeup, 4096)))
        self._on_signal[signum] = callback
        signal.signal(signum, lambda *_: self.caught.add(signum))

    def _signalled(self, signals: bytes) -> None:
        for signum in set(signals) & self._on_signal.keys():
            self._on_signal[signum]()

    def suspend(self) -> None:
        """Stops this process until SIGCONT. The clock of its timers stands still meanwhile."""
        now = self.time()
        os.kill(os.getpid(), signal.SIGSTOP)
        behind_s = time.monotonic() - now
        self.time = lambda: time.monotonic() - behind_s

    def stop(self) -> None:
        self._running = False

    def run_soon(self) -> None:
        while self._soon:
            self._soon.popitem(last=False)[0]()

    def run(self) -> None:
        while True:
            self.run_soon()
            if not self._running:
                return
            if self._shortest_turn_s:
                if (left_s := self._woke_at + self._shortest_turn_s - time.monotonic()) > 0:
                    time.sleep(left_s)
                self._shortest_turn_s = 0.0
            timeout = None
            if self._timers:
                timeout = min(max(0, self._timers[0][0] - self.time()), _MAX_SLEEP_S)
            ready = self._selector.select(timeout)
            self._woke_at = time.monotonic()
            for key, events in ready:
                readable, writable = key.data
                if events & selectors.EVENT_READ:
                    readable()
                if events & selectors.EVENT_WRITE:
                    writable()
            now = self.time()  # once, so that a timer set for at once waits for the next turn
            while self._timers and self._timers[0][0] <= now:
                when, _, timer = heapq.heappop(self._timers)
                timer.wake(when)

    def wake_at(self, when: float, timer: "Timer") -> None:
        heapq.heappush(self._timers, (when, next(self._order), timer))


class Timer:
    """An alarm that is cheap to move: setting it later, or clearing it, touches no heap."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._callback: Callback | None = None
        self._when = 0.0
        self._queued_for: float | None = None

    @property
    def is_set(self) -> bool:
        return self._callback is not None

    def set(self, delay_s: float, callback: Callback) -> None:
        self._callback = callback
        self._when = self._loop.time() + delay_s
        self._queue()

    def clear(self) -> None:
        self._callback = None

    def _queue(self) -> None:
        if self._queued_for is None or self._when < self._queued_for:
            self._queued_for = self._when
            self._loop.wake_at(self._when, self)

    def wake(self, when: float) -> None:
        if when != self._queued_for:
            return
        self._queued_for = None
        if self._callback and when < self._when and self._loop.time() < self._when:
            self._queue()
        elif self._callback:
            callback, self._callback = self._callback, None
            callback()


def watch_process(loop: Loop, process: Process, died: Callback) -> None:
    """Learns of the death of a process on this machine: by its handle, where there are those."""

    def on_handle(handle: int) -> None:
        loop.watch(handle, None)
        os.close(handle)
        died()

    def poll() -> None:
        if is_alive(process):
            Timer(loop).set(_POLL_S, poll)
        else:
            died()

    with suppress(ProcessLookupError):
        if (handle := open_handle(process)) is not None:
            loop.watch(handle, lambda: on_handle(handle))
            return
    loop.soon(poll)
