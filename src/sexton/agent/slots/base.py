"""A slot: one keeper, and the line of attempts that it works through.

Every attempt that enters the line leaves it once: `Returned` if its ticket was taken back, or else
`Finished` when its tree is proven empty, by the keeper or, if that was killed, by the agent.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Protocol

from sexton.agent.attempts import Report
from sexton.agent.keeper_handle import KeeperHandle, NodeConfig
from sexton.agent.slots.queue import SlotQueue
from sexton.contain.channel import Frame
from sexton.contain.containment import MARK_WIDTH
from sexton.model.jobs import Context, Outcome, Reason
from sexton.model.jobs import OutputStream as Which
from sexton.model.units import printable
from sexton.protocol.agent import (
    Assign,
    Finished,
    Progress,
    Relayed,
    Returned,
    Signalled,
    Started,
    StopMode,
    Stopping,
    Stuck,
)
from sexton.wire.loop import Timer
from sexton.wire.stream import ByteStream

# An attempt that has waited this long behind others goes back, to find a slot that is free.
PATIENCE_S = 0.02
_MAX_FAILED_STARTS = 3
# Waking costs an agent more than a short job's end does. While a slot has work for several such
# turns, the agent takes the ends in batches.
_BUSY_TURN_S = 0.003
# How often a job's memory is measured, with a limit and without.
LIMIT_SAMPLE_S = 0.1
SAMPLE_S = 1.0


def reason_for(returncode: int) -> Reason:
    return "signal" if returncode < 0 else "exit"


class Host(Protocol):
    """What a slot needs of its agent."""

    site: NodeConfig
    failed_starts: dict[Hashable, int]
    deadline: float | None
    report: Callable[[Report], None]
    progress: Callable[[Progress], None]
    relay: Callable[[Relayed], None]
    warn: Callable[[], None]  # that every process of the node may be getting a signal
    is_closing: bool

    def remains(self, attempt: int, outcome: Outcome) -> Outcome: ...

    def review(self, slot: "Slot") -> None:
        """The slot has fallen idle, is retiring, is stuck or is closed."""


class Slot(ABC):
    def __init__(self, host: Host, key: Hashable, fenced: bool) -> None:
        self.key = key  # what it can run
        self.mark = os.urandom(MARK_WIDTH // 2).hex()
        self.newest = 0  # of the attempts that it was ever given
        self._fenced = fenced
        self._peak_bytes = 0
        self._sampler = Timer(host.site.loop)
        self.lane: int | None = None
        self.retiring = False  # it takes no more
        self.closed = False
        self._host = host
        self._loop = host.site.loop
        self._line = SlotQueue()
        self.attempts = self._line.attempts
        self._keeper: KeeperHandle | None = None
        self._ready: ByteStream | None = (
            None  # where attempts go, once somebody is there to claim them
        )
        self._announced = 0
        self._is_interrupted = False
        self._timeout = Timer(self._loop)
        self._patience = Timer(self._loop)

    @abstractmethod
    def _open(self, assign: Assign, context: Context) -> KeeperHandle: ...

    @abstractmethod
    def _frame(self, assign: Assign, context: Context) -> Frame: ...

    @abstractmethod
    def _interrupt(self, attempt: int, grace_s: float) -> None: ...

    @abstractmethod
    def _signal(self, attempt: int, signum: int) -> None: ...

    @abstractmethod
    def output_path(self, stream: Which) -> str | None:
        """Where the running attempt's output gathers."""

    @abstractmethod
    def _catch_up(self) -> None:
        """Reads the reports that have already arrived."""

    @abstractmethod
    def retire(self, force: bool) -> None:
        """Ends a slot that has no attempts."""

    @property
    def keeper(self) -> KeeperHandle | None:
        return self._keeper

    @property
    def stuck(self) -> bool:
        return self._keeper is not None and self._keeper.stuck

    @property
    def may_have_processes(self) -> bool:
        return bool(self.attempts)

    def renew_fence(self) -> None:
        if self._fenced and self._keeper:
            self._keeper.tell("fence", self._host.deadline)

    def give(self, assign: Assign, context: Context) -> None:
        if self.retiring:
            self._host.report(Returned([assign.attempt]))
            return
        self.newest = assign.attempt
        self._line.add(assign, self._frame(assign, context))
        self._loop.soon(self._advance)
        self.open(assign, context)

    def open(self, assign: Assign, context: Context) -> None:
        """Starts what it takes to run such an attempt, unless that is done."""
        if not self._keeper:
            try:
                self._keeper = self._open(assign, context)
                self.renew_fence()
            except OSError as error:
                cause = printable(f"no keeper could start: {error}")
                self._fail_start(Outcome(reason="lost", error=cause))

    def _isolate(self, attempt: int) -> bool:
        """Hands back all that has not begun. Returns whether this attempt may be running."""
        self._hand_back(self._line.take_back())
        # If a later one has begun, this one is over, and its report is on its way.
        return bool(self.attempts) and self.attempts[-1].attempt == attempt

    def stop(self, attempt: int, stop_mode: StopMode) -> None:
        running = self._isolate(attempt)
        if stop_mode == "withdraw":
            return
        if running:
            self._timeout.clear()
            self._host.report(Stopping(attempt, stop_mode))
            self._interrupt(
                attempt, 0 if stop_mode == "kill" else self.attempts[-1].options.grace_s
            )
        elif not (self.attempts or self._ready or self.retiring):
            self.retire(force=True)  # its start may be what hangs

    def signal(self, attempt: int, signum: int) -> None:
        if self._isolate(attempt):
            self._signal(attempt, signum)

    def on_sent(self, signum: int, pids: list[int]) -> None:
        if self.attempts:
            self._host.report(Signalled(self._signalled().attempt, signum, tuple(pids)))

    def on_caught(self, stops: bool) -> None:
        if stops:
            self._is_interrupted = True
        else:
            self._host.warn()

    def _signalled(self) -> Assign:
        return self.attempts[0]

    def _plan_sample(self) -> None:
        self._sampler.set(
            LIMIT_SAMPLE_S if self.attempts[0].options.memory else SAMPLE_S, self._sample
        )

    def _sample(self) -> None:
        if self.attempts and self._keeper:
            head = self.attempts[0]
            self._keeper.tell("measure", head.attempt, head.options.memory)

    def on_measured(self, attempt: int, size: int) -> None:
        if not self.attempts or self.attempts[0].attempt != attempt:
            return
        self._peak_bytes = max(self._peak_bytes, size)
        if 0 < self.attempts[0].options.memory < size and self._isolate(attempt):
            self._timeout.clear()
            self._host.report(Stopping(attempt, "memory"))
            self._interrupt(attempt, 0)
        elif self.attempts:
            self._plan_sample()

    def _become_ready(self, stream: ByteStream) -> None:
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
                self._on_begun()
                if head.options.timeout_s is not None and not self.retiring:
                    self._timeout.set(head.options.timeout_s, self._on_timeout)
        if len(self.attempts) > 1 and not self._patience.is_set:
            newest = self.attempts[-1].attempt
            self._patience.set(PATIENCE_S, lambda: self._lose_patience(newest))

    def _on_begun(self) -> None:
        self._plan_sample()

    def _lose_patience(self, newest: int) -> None:
        if len(self.attempts) > 1 and self.attempts[1].attempt <= newest:
            self._hand_back(self._line.take_back(keep=0 if self._ready else 1))
        self._advance()

    def _hand_back(self, unbegun: list[Assign]) -> None:
        if unbegun:
            if not self.attempts:
                self._timeout.clear()
                self._host.review(self)
            self._announced = min(self._announced, unbegun[0].attempt - 1)
            self._host.report(Returned([assign.attempt for assign in unbegun]))

    def _finish(self, outcome: Outcome) -> None:
        self._timeout.clear()
        if self._peak_bytes:
            outcome.peak_bytes, self._peak_bytes = max(outcome.peak_bytes, self._peak_bytes), 0
        if self._is_interrupted:
            outcome.reason = outcome.reason or "cancel"
        finished = Finished(self.attempts.popleft().attempt, outcome)
        if self.attempts:
            self._loop.soon(self._advance)
            if len(self.attempts) > 3 and len(self.attempts) * outcome.wall_s > 2 * _BUSY_TURN_S:
                self._loop.stretch(_BUSY_TURN_S)
        else:
            self._host.review(self)
        self._host.report(finished)

    def _on_timeout(self) -> None:
        assert self._keeper
        head = self.attempts[0]
        unbegun = self._line.take_back()
        # Whoever should have claimed it is frozen, or the time was very short.
        if not self.attempts:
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
            if for_good or failures >= _MAX_FAILED_STARTS:
                self.attempts.append(unbegun.pop(0))
            else:
                self._host.failed_starts[self.key] = failures
        self._hand_back(unbegun)
        self._end(outcome)

    def _end(self, outcome: Outcome) -> None:
        """The tree is empty and the slot is over. The outcome is that of its running attempt."""
        self._stop_claiming()
        while self.attempts:
            attempt = self.attempts[0].attempt
            if outcome.value is None:
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._host.site.blobs}/{attempt}.result")
            self._finish(self._with_remains(attempt, outcome))
        self.close()

    def _with_remains(self, attempt: int, outcome: Outcome) -> Outcome:
        return self._host.remains(attempt, outcome)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = self.retiring = True
        self._timeout.clear()
        self._patience.clear()
        self._sampler.clear()
        self._line.close()
        if self._keeper:
            self._keeper.close()
        self._host.review(self)
