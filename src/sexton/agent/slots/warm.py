"""The slot of a warm worker. At every moment one attempt answers for it, and has the grant.

That is the first in its queue or, with none, the last that finished. So that attempt is not
reported as over, whether it ran or not, until the next has taken its place or the worker is gone.
"""

from collections.abc import Hashable

from sexton.agent.attempts import HandedOver
from sexton.agent.slots.base import SlotHost
from sexton.agent.slots.worker import WorkerSlot
from sexton.contain import messages
from sexton.model.jobs import Context, Outcome
from sexton.protocol import agent as ap
from sexton.wire.loop import Timer


class WarmSlot(WorkerSlot):
    is_reserved = True

    def __init__(self, host: SlotHost, key: Hashable, fenced: bool, idle_timeout_s: float) -> None:
        super().__init__(host, key, fenced)
        self._idle_timeout_s = idle_timeout_s
        self._idle_timer = Timer(self._loop)
        self._holder = 0  # the attempt that has finished, and has the grant
        self._unreturned: list[ap.Assign] = []
        self._is_gone = False

    def has(self, attempt: int) -> bool:
        return attempt == self._holder or super().has(attempt)

    def add(self, assign: ap.Assign, context: Context) -> None:
        super().add(assign, context)
        if self._holder and self.attempts:
            holder, self._holder = self._holder, 0
            self._listener.on_report(HandedOver(holder, assign.attempt))

    def stop(self, attempt: int, stop_mode: ap.StopMode) -> None:
        if attempt != self._holder:
            super().stop(attempt, stop_mode)
        elif stop_mode == "kill" or not self.retiring:
            self.retire(force=stop_mode == "kill")

    def signal(self, attempt: int, signum: int) -> None:
        if attempt != self._holder:
            super().signal(attempt, signum)

    def _finished(self, attempt: int, outcome: Outcome) -> ap.Finished:
        if self.attempts or self._is_gone:
            return ap.Finished(attempt, outcome)
        self._holder = attempt
        self._idle_timer.set(self._idle_timeout_s, self._on_idle_timeout)
        return ap.Finished(attempt, outcome, housekeeping=True, is_warm=True)

    def _on_idle_timeout(self) -> None:
        if self._holder and not self.retiring:
            self.retire(force=False)

    def _return(self, unclaimed: list[ap.Assign]) -> None:
        if self.attempts or self._is_gone or not unclaimed:
            super()._return(unclaimed)
            return
        self._unreturned += unclaimed
        if self.keeper and not self.retiring:
            self.retire(force=not self._ready)

    def on_keeper_message(self, message: object) -> None:
        super().on_keeper_message(message)
        if isinstance(message, messages.TreeStuck) and not self.attempts:
            holder = self._unreturned[0].attempt if self._unreturned else self._holder
            self._listener.on_report(ap.Stuck(holder, tuple(message.pids)))

    def _end(self, outcome: Outcome) -> None:
        self._is_gone = True
        super()._end(outcome)

    def close(self) -> None:
        is_new, is_stuck = not self.closed, self.stuck and not self._is_gone
        super().close()
        self._idle_timer.clear()
        if is_new and not is_stuck:
            if self._holder:
                self._listener.on_report(ap.Cleaned(self._holder))
            super()._return(self._unreturned)
