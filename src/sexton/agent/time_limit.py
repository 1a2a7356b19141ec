"""Stops a node's jobs so that each has its whole grace before the allocation ends."""

from collections.abc import Callable
from functools import partial

from sexton.model.time_limits import Deadlines
from sexton.wire.loop import Loop, Timer


class TimeLimit:
    def __init__(self, loop: Loop, deadlines: Deadlines, stop: Callable[[float], None]) -> None:
        """`stop` is to stop the jobs that have that grace."""
        self._loop = loop
        self._deadlines = deadlines
        self._stop = stop
        self._began = loop.time()
        self._planned: set[float] = set()
        self.grace_s = deadlines.grace_s

    def last_start_s(self) -> float:
        return self._began + self._deadlines.last_start_s - self._loop.time()

    def admit(self, grace_s: float) -> bool:
        """Plans the stop of a job. Returns False if that is due already."""
        stop_s = self._deadlines.stop_s_for(grace_s)
        left_s = self._began + stop_s - self._loop.time()
        if left_s > 0 and stop_s < self._deadlines.stop_s and grace_s not in self._planned:
            self._planned.add(grace_s)
            Timer(self._loop).set(left_s, partial(self._stop, grace_s))
        return left_s > 0
