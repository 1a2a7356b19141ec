"""Threads that go on submitting the jobs of a `map` after that call has returned.

Their work was asked for before any shutdown. So a pool that is shutting down still takes their
jobs, and does not end while one of them is busy. Whatever stops all of a pool's jobs stops them.
"""

import os
import threading
from collections.abc import Callable


class FeederThread(threading.Thread):
    """It is a daemon, as nothing can interrupt a read that never returns."""

    is_stopped = False

    def is_busy(self) -> bool:
        raise NotImplementedError

    def finish(self) -> None:
        """Returns once it is not busy."""
        raise NotImplementedError

    def stop(self) -> None:
        raise NotImplementedError


_all: dict[FeederThread, None] = {}  # of every pool
os.register_at_fork(after_in_child=_all.clear)


class Feeders:
    """Those of one pool."""

    def __init__(self, on_idle: Callable[[], object] = lambda: None) -> None:
        self.on_idle = on_idle
        self._own: dict[FeederThread, None] = {}

    def start(self, feeder: FeederThread) -> bool:
        """Returns False if no thread can be had."""
        self._own[feeder] = _all[feeder] = None
        try:
            feeder.start()
        except RuntimeError:
            self.remove(feeder)
            return False
        return True

    def remove(self, feeder: FeederThread) -> None:
        self._own.pop(feeder, None)
        _all.pop(feeder, None)
        self.on_idle()

    def include_this_thread(self) -> bool:
        thread = threading.current_thread()
        return isinstance(thread, FeederThread) and thread in self._own and not thread.is_stopped

    def are_busy(self) -> bool:
        # Twice, as one may pass work to another and go idle while they are being asked.
        return any(feeder.is_busy() for _ in range(2) for feeder in self._own.copy())

    def finish(self) -> None:
        if self.include_this_thread():  # it would wait for itself
            self.stop()
        _finish(self._own)

    def stop(self) -> None:
        for feeder in self._own.copy():
            feeder.stop()


def _finish(feeders: dict[FeederThread, None]) -> None:
    while busy := [each for each in feeders.copy() if each in _all and each.is_busy()]:
        for feeder in busy:
            feeder.finish()


def finish_all() -> None:
    _finish(_all)
