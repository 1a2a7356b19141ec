"""When a node that is short of processes, descriptors or memory tries again to start a slot."""

from collections.abc import Callable

from sexton.contain import shortage
from sexton.contain.startup import say
from sexton.wire.loop import Callback, Loop, Timer

# The shortage has passed once the next try is this old, and nothing has failed.
_QUIET_S = 1.0


class Backoff:
    def __init__(self, loop: Loop, report: Callable[[str], None], resume: Callback) -> None:
        self._loop = loop
        self._report = report
        self._resume = resume
        self.is_short = False
        self._gaps = shortage.gaps()
        self._pause, self._quiet = Timer(loop), Timer(loop)
        self._notice_at: float | None = None

    @property
    def is_paused(self) -> bool:
        return self._pause.is_set

    def on_failure(self, why: str) -> None:
        now = self._loop.time()
        if not self.is_short:
            self.is_short, self._gaps = True, shortage.gaps()
            self._notice_at = now + shortage.NOTICE_S
        elif self._notice_at and now > self._notice_at:
            self._notice_at = None
            say(f"jobs wait, as {why}")
        if not self.is_paused:
            gap_s = next(self._gaps)
            self._pause.set(gap_s, self._resume)
            self._quiet.set(gap_s + _QUIET_S, self._end)
        self._report(why)

    def _end(self) -> None:
        self.is_short = False
        self._report("")
        self._resume()
