"""The time and memory of each call."""

import os
import resource
import time
from contextlib import suppress

from sexton.contain import keeper, process

# A shorter call cannot have waited for a child, or touched much memory.
_SHORT_S = 0.0005


class UsageMeter:
    def __init__(self, limit: int) -> None:
        self._most_kept = limit and (limit + process.table.resident_bytes(os.getpid())) // 2
        self._child_peak = 0
        self._cpu_s = time.process_time()
        self._children_s = 0.0
        self._resident = 0
        self.read(_SHORT_S)

    def read(self, wall_s: float) -> tuple[float, float, int]:
        """Wall time, CPU time and peak memory since the last reading."""
        was, self._cpu_s = self._cpu_s, time.process_time()
        was = min(was, self._cpu_s)
        if wall_s < _SHORT_S:
            return wall_s, self._cpu_s - was, self._resident
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        before, self._children_s = self._children_s, children.ru_utime + children.ru_stime
        peak = _peak()
        if peak > self._resident:
            with suppress(OSError):  # Linux alone can start the count anew
                fd = os.open("/proc/self/clear_refs", os.O_WRONLY)
                os.write(fd, b"5")
                os.close(fd)
            self._resident = _peak()
        if children.ru_maxrss > self._child_peak:  # or else it may be an earlier call's
            self._child_peak = children.ru_maxrss
            peak = max(peak, children.ru_maxrss * keeper.MAXRSS_BYTES)
        return wall_s, self._cpu_s - was + self._children_s - before, peak

    def skip(self, cpu_s: float) -> None:
        """Other calls have used so much since the last reading."""
        self._cpu_s += cpu_s

    @property
    def resident_bytes(self) -> int:
        return self._resident

    def is_bloated(self) -> bool:
        """Calls have kept half of the room under the limit, which the next would be blamed for."""
        return bool(self._most_kept) and process.table.resident_bytes(os.getpid()) > self._most_kept


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * keeper.MAXRSS_BYTES
