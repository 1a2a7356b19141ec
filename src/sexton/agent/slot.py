"""A slot: one keeper, and the line of attempts that it works through.

Every attempt that enters the line leaves it once: `Returned` if its ticket was taken back, or else
`Finished` when its tree is proven empty, by the keeper or, if that was killed, by the agent.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import suppress
from typing import Protocol

from sexton.agent.keeper import Keeper, Site
from sexton.agent.line import Line
from sexton.contain.channel import Frame
from sexton.model.jobs import Context, Outcome, Reason
from sexton.model.messages import Assign, Finished, FromAgent, Returned, Started, Stopping, Stuck
from sexton.model.units import printable
from sexton.wire.loop import Timer
from sexton.wire.stream import Stream

# An attempt that has waited this long behind others goes back, to find a slot that is free.
PATIENCE_S = 0.02
_MOST_FAILED_STARTS = 3


def reason_for(returncode: int) -> Reason:
    return "signal" if returncode < 0 else "exit"


class Host(Protocol):
    """What a slot needs of its agent."""

    site: Site
    failed_starts: dict[Hashable, int]

    def report(self, message: FromAgent) -> None: ...

    def review(self, slot: "Slot") -> None:
        """The slot has fallen idle, is retiring, is stuck or is closed."""


class Slot(ABC):
    def __init__(self, host: Host, key: Hashable) -> None:
        self.key = key  # what it can run
        self.lane: int | None = None
        self.retiring = False  # it takes no more
        self.closed = False
        self._host = host
        self._loop = host.site.loop
        self._line = Line()
        self.attempts = self._line.attempts
        self._keeper: Keeper | None = None
        self._ready: Stream | None = None  # where attempts go, once somebody is there to claim them
        self._announced = 0
        self._timeout = Timer(self._loop)
        self._patience = Timer(self._loop)

    @abstractmethod
    def _open(self, assign: Assign, context: Context) -> Keeper: ...

    @abstractmethod
    def _frame(self, assign: Assign, context: Context) -> Frame: ...

    @abstractmethod
    def _interrupt(self, attempt: int, grace_s: float) -> None: ...

    @abstractmethod
    def _catch_up(self) -> None:
        """Reads the reports that have already arrived."""

    @abstractmethod
    def retire(self, force: bool) -> None:
        """Ends a slot that has no attempts."""

    @property
    def stuck(self) -> bool:
        return self._keeper is not None and self._keeper.stuck

    def give(self, assign: Assign, context: Context) -> None:
        if self.retiring:
            self._host.report(Returned([assign.attempt]))
            return
        self._line.add(assign, self._frame(assign, context))
        self._loop.soon(self._advance)
        if not self._keeper:
            try:
                self._keeper = self._open(assign, context)
            except OSError as error:
                cause = printable(f"no keeper could start: {error}")
                self._fail_start(Outcome(reason="lost", error=cause))

    def stop(self, attempt: int, grace_s: float | None) -> None:
        """With no grace period, the attempt is stopped only if it has not begun."""
        self._hand_back(self._line.take_back())
        # If a later one has begun, this one is over, and its report is on its way.
        if grace_s is not None and self.attempts and self.attempts[-1].attempt == attempt:
            self._timeout.clear()
            self._interrupt(attempt, grace_s)
        elif grace_s is not None and not (self.attempts or self._ready or self.retiring):
            self.retire(force=True)  # its start may be what hangs

    def _become_ready(self, stream: Stream) -> None:
        self._ready = stream
        self._host.failed_starts.pop(self.key, None)
        self._loop.soon(self._advance)

    def _advance(self) -> None:
        """Runs once a turn: sends what is new, and starts the clocks."""
        if not self.attempts:
            return
        head = self.attempts[0]
        if self._ready:
            self._line.send(self._ready)
            if head.attempt > self._announced:
                self._announced = head.attempt
                self._host.report(Started(head.attempt))
                if head.options.timeout_s is not None and not self.retiring:
                    self._timeout.set(head.options.timeout_s, self._on_timeout)
        if len(self.attempts) > 1 and not self._patience.is_set:
            newest = self.attempts[-1].attempt
            self._patience.set(PATIENCE_S, lambda: self._lose_patience(newest))

    def _lose_patience(self, newest: int) -> None:
        if len(self.attempts) > 1 and self.attempts[1].attempt <= newest:
            self._hand_back(self._line.take_back(keep=0 if self._ready else 1))
        self._advance()

    def _hand_back(self, unbegun: list[Assign]) -> None:
        if unbegun:
            self._host.report(Returned([assign.attempt for assign in unbegun]))
            if not self.attempts:
                self._timeout.clear()
                self._host.review(self)

    def _finish(self, outcome: Outcome) -> None:
        self._timeout.clear()
        self._host.report(Finished(self.attempts.popleft().attempt, outcome))
        if self.attempts:
            self._loop.soon(self._advance)
        else:
            self._host.review(self)

    def _on_timeout(self) -> None:
        assert self._keeper
        head = self.attempts[0]
        unbegun = self._line.take_back()
        if (
            not self.attempts
        ):  # whoever should have claimed it is frozen, or the time was very short
            self.attempts.append(unbegun.pop(0))
            self._host.report(Stopping(head.attempt, "timeout"))
            self._keeper.give_up()
        elif self.attempts[-1] is head:
            self._host.report(Stopping(head.attempt, "timeout"))
            self._interrupt(head.attempt, head.options.grace_s)
        self._hand_back(unbegun)

    def _stop_claiming(self) -> None:
        """Afterwards the line holds only the attempt that is running, if one is."""
        self.retiring = True
        self._timeout.clear()
        self._hand_back(self._line.take_back())
        self._catch_up()
        self._host.review(self)

    def on_dying(self) -> None:
        if self._ready:
            self._stop_claiming()

    def on_stuck(self, pids: list[int]) -> None:
        self._hand_back(self._line.take_back())
        if self.attempts:
            self._host.report(Stuck(self.attempts[0].attempt, tuple(pids)))
        self._host.review(self)

    def on_lost(self) -> None:
        if self._ready:
            self._end(Outcome(reason="lost", error="its keeper was killed"))
        else:
            self._fail_start(Outcome(reason="lost", error="its keeper died as it started"))

    def _fail_start(self, outcome: Outcome, *, for_good: bool = False) -> None:
        """One bad start may be somebody's kill. Several in a row fail the job, so nothing loops."""
        self.retiring = True
        unbegun = self._line.take_back()
        if unbegun:
            failures = self._host.failed_starts.pop(self.key, 0) + 1
            if for_good or failures >= _MOST_FAILED_STARTS:
                self.attempts.append(unbegun.pop(0))
            else:
                self._host.failed_starts[self.key] = failures
        self._hand_back(unbegun)
        self._end(outcome)

    def _end(self, outcome: Outcome) -> None:
        """The tree is empty and the slot is over. The outcome is that of its running attempt."""
        self._stop_claiming()
        while self.attempts:
            for stream in ("result", "stdout", "stderr"):
                name = f"{self.attempts[0].attempt}.{stream}"
                if name not in outcome.files():
                    with suppress(FileNotFoundError):
                        os.unlink(f"{self._host.site.blobs}/{name}")
            self._finish(outcome)
        self.close()

    def close(self) -> None:
        if self.closed:
            return
        self.closed = self.retiring = True
        self._timeout.clear()
        self._patience.clear()
        self._line.close()
        if self._keeper:
            self._keeper.close()
        self._host.review(self)
