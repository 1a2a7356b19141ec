"""The slot of an actor. Its first attempt makes the object, and lasts until the worker is gone.

Once the object is there, that attempt leaves the queue, which then holds the method calls.
"""

import os
import signal
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from msgspec import structs

from sexton.agent.slots.base import SlotHost
from sexton.agent.slots.worker import WorkerSlot
from sexton.contain import messages
from sexton.contain.messages import WORKER
from sexton.model.jobs import Context, Outcome, Reason, Value
from sexton.protocol import agent as ap
from sexton.wire.loop import Timer


class ActorSlot(WorkerSlot):
    is_reserved = True

    def __init__(self, host: SlotHost, key: Hashable, fenced: bool) -> None:
        super().__init__(host, key, fenced)
        self._life: ap.Assign | None = None  # once the object is made
        self._made = Outcome()  # how that went
        self._made_at = 0.0
        self._ending: Outcome | None = None  # why we have stopped the worker
        self._life_timer, self._grace_timer = Timer(self._loop), Timer(self._loop)
        self._cancel_file = self._crash_file + messages.CANCEL_SUFFIX

    def has(self, attempt: int) -> bool:
        return self._is_life(attempt) or super().has(attempt)

    def _is_life(self, attempt: int) -> bool:
        return self._life is not None and self._life.attempt == attempt

    def view(self) -> tuple[int, int | None, str, int | None, bool]:
        view = super().view()
        return (*view[:2], "busy", self._life.job, False) if self._life else view

    def add(self, assign: ap.Assign, context: Context) -> None:
        """A call runs with the actor's settings and code, whoever makes it."""
        super().add(assign, self._context or context)

    def _max_tasks(self, assign: ap.Assign, context: Context) -> None:
        """It is never replaced."""

    def retire_after_call(self) -> None:
        """Its state would be lost."""

    def _on_waited_long(self, newest: int, enough: int) -> None:
        """No other slot could run them."""

    def _measured(self) -> ap.Assign | None:
        return self._life or super()._measured()

    def _plan_sample(self) -> None:
        if not self._sampler.is_set:  # or a series of short calls would put it off for ever
            super()._plan_sample()

    def _signal_target(self) -> ap.Assign:
        return self._life or super()._signal_target()

    def _on_result(
        self, kind: str, attempt: int, usage: tuple[float, float, int], ok: bool, *rest: Any
    ) -> None:
        value, error, leftovers, last, printed, *more = rest
        head = self.attempts[0]
        if self._life is None and ok and not (last or self.retiring):
            self._on_made(usage[0], value, printed)
            return
        if head.attempt == self._stopped:
            self._grace_timer.clear()
        last = last or self._life is None
        super()._on_result(kind, attempt, usage, ok, value, error, leftovers, last, printed, *more)
        if head.options.ends_actor and self._life and not self.retiring:
            self._end_life(Outcome(), self._life.options.grace_s)

    def _on_made(self, wall_s: float, value: Value, printed: tuple[Value, Value] | None) -> None:
        life, self._made = self.attempts[0], Outcome(wall_s, value)
        self._made.stdout, self._made.stderr = printed or (b"", b"")
        if self._output_relay and printed:
            self._output_relay.relay_rest(life, self._made, self.node.blobs)
        self._life, self._made_at = self.attempts.popleft(), self._loop.time()
        self._timeout.clear()
        if (timeout_s := life.options.timeout_s) is not None:
            self._life_timer.set(max(0, timeout_s - wall_s), self._on_life_timeout)
        self._listener.on_report(ap.Serving(life.attempt))

    def _on_life_timeout(self) -> None:
        assert self._life
        if not self.retiring:
            self._end_life(Outcome(reason="timeout"), self._life.options.grace_s)

    def _end_life(self, why: Outcome, grace_s: float) -> None:
        assert self._life
        self._take_back()
        self._ending = self._ending or why
        self._listener.on_report(ap.Stopping(self._life.attempt, self._ending.reason))
        self._stop_worker(grace_s)

    def _may_be_running(self, attempt: int) -> bool:
        return self._is_life(attempt) or super()._may_be_running(attempt)

    def stop(self, attempt: int, stop_mode: ap.StopMode) -> None:
        if self._life is None:
            self._stop_unmade(attempt, stop_mode)
        elif not self._is_life(attempt):
            super().stop(attempt, stop_mode)
        elif stop_mode != "withdraw":
            grace_s = 0 if stop_mode == "kill" else self._life.options.grace_s
            self._stop_running(attempt, stop_mode, grace_s)

    def _stop_unmade(self, attempt: int, stop_mode: ap.StopMode) -> None:
        """The grant lasts as long as the worker, so the attempt is never handed back."""
        if stop_mode != "withdraw":
            if unclaimed := self._queue.take_back():
                self.attempts.extend(unclaimed)
                self._held_outcome = self._held_outcome or Outcome(reason=stop_mode)
            super().stop(attempt, stop_mode)

    def _stop_running(self, attempt: int, cause: Reason, grace_s: float) -> None:
        if self._is_life(attempt):
            self._end_life(Outcome(reason=cause), grace_s)
        else:
            super()._stop_running(attempt, cause, grace_s)

    def _interrupt(self, attempt: int, grace_s: float) -> None:
        """A call is given its grace period to return, and the actor goes on if it does."""
        if self._life is None or self.retiring:
            super()._interrupt(attempt, grace_s)
            return
        assert self.keeper
        job = self.attempts[-1].job
        how = "was cancelled, and did not return in time" if grace_s else "was killed"
        why = Outcome(reason="kill", error=f"its call, job {job}, {how}")
        if not grace_s:
            self._end_life(why, 0)
        elif not self._grace_timer.is_set:
            with suppress(OSError), open(self._cancel_file, "w") as file:
                file.write(str(attempt))
            self.keeper.send(messages.SignalMainUnreported(WORKER, int(signal.SIGIO)))
            self._grace_timer.set(grace_s, lambda: self._end_life(why, 0))

    def _signal(self, attempt: int, signum: int) -> None:
        assert self.keeper
        self.keeper.send(messages.SignalMain(WORKER, signum))

    def on_keeper_message(self, message: object) -> None:
        super().on_keeper_message(message)
        match message:
            case messages.SignalSent(_, signum, pids) if self._life and not self.attempts:
                self._listener.on_report(ap.Signalled(self._life.attempt, signum, tuple(pids)))
            case messages.TreeStuck(pids=pids) if self._life:
                self._listener.on_report(ap.Stuck(self._life.attempt, tuple(pids)))
            case messages.SweepingLeftovers() if self._life and not self._ending:
                self._listener.on_report(ap.Stopping(self._life.attempt, None))

    def _finish(self, outcome: Outcome) -> None:
        """The peak that was sampled is the actor's, and not this call's."""
        peak_bytes = self._peak_bytes if self._life else 0
        self._peak_bytes -= peak_bytes
        super()._finish(outcome)
        self._peak_bytes += peak_bytes

    def _end(self, outcome: Outcome) -> None:
        """`outcome` is that of a call that returned as the worker was ended, or of the worker."""
        self._read_pending()
        life, is_returned = self._life, outcome is self._held_outcome
        if life is None:
            super()._end(outcome)
            return
        died = Outcome(reason="lost", error="its worker was stopped") if is_returned else outcome
        end = structs.replace(self._ending or died, stdout=self._made.stdout)
        end.stderr, end.value = self._made.stderr, None if end.reason else self._made.value
        end.wall_s = self._made.wall_s + self._loop.time() - self._made_at
        end.cpu_s, end.peak_bytes = self._cpu_s + died.cpu_s, self._peak_bytes
        if self._is_interrupted:
            end.reason = end.reason or "cancel"
        if self._ending and not is_returned:
            outcome = Outcome(reason="lost", error=f"its actor, job {life.job}, was stopped")
        self._not_started = None  # a call that was short of something has ended the actor
        super()._end(outcome)
        self._life = None
        self._listener.on_report(ap.Finished(life.attempt, end))

    def close(self) -> None:
        super().close()
        self._life_timer.clear()
        self._grace_timer.clear()
        with suppress(FileNotFoundError):
            os.unlink(self._cancel_file)
