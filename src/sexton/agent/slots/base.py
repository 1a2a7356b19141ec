"""A slot: one keeper, and the queue of attempts that it works through.

Every attempt that enters the queue leaves it once: `Returned` if it was taken back unclaimed, or
else `Finished` when its tree is proven empty, by the keeper or, if that was killed, by the agent.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Protocol

from sexton.agent.attempts import SlotReport, Split
from sexton.agent.keeper_handle import KeeperHandle, NodeConfig
from sexton.agent.slots.queue import SlotQueue
from sexton.agent.slots.result_files import SlotResultFiles
from sexton.contain import channel, containment, messages, shortage
from sexton.contain.process import Process
from sexton.model.jobs import Context, Outcome, OutputStream, Reason
from sexton.model.units import printable
from sexton.protocol import agent as ap
from sexton.wire.loop import Timer
from sexton.wire.stream import ByteStream

# An attempt that has waited this long behind others goes back, to find a slot that is free.
MAX_WAIT_S = 0.02
_MAX_FAILED_STARTS = 3
_ROOM_TO_START = 4  # descriptors
# Waking costs an agent more than a short job's end does. While a slot has work for several such
# turns, the agent takes the ends in batches.
_BUSY_TURN_S = 0.003
# After a job this brief, the next is likely to end before its start is worth a report.
_BRIEF_S = 0.002
_START_REPORT_DELAY_S = 0.005

# How often a job's memory is measured, with a limit and without.
_LIMIT_SAMPLE_S = 0.1
_SAMPLE_S = 1.0


def reason_for(returncode: int) -> Reason:
    return "signal" if returncode < 0 else "exit"


class SlotListener(Protocol):
    def on_report(self, report: SlotReport) -> None: ...

    def on_split(self, split: Split) -> None: ...

    def on_progress(self, progress: ap.Progress) -> None: ...

    def on_relay(self, message: ap.Relayed) -> None: ...

    def on_not_serving(self, attempt: int) -> None: ...

    def on_shortage(self, why: str) -> None:
        """With no text, it has passed."""

    def on_keeper_signalled(self) -> None:
        """Every process of the node may be getting that signal."""


class SlotHost(Protocol):
    """What a slot needs of its pool."""

    node: NodeConfig
    listener: SlotListener
    failed_starts: dict[Hashable, int]
    deadline: float | None
    is_closing: bool

    def partial_output(self, attempt: int, outcome: Outcome) -> Outcome: ...

    def on_slot_changed(self, slot: "Slot") -> None:
        """The slot has fallen idle, is retiring, is stuck or is closed."""

    def on_slot_ready(self) -> None: ...

    def on_shortage(self, why: str) -> None: ...

    def wait_for_slot(self, assign: ap.Assign, context: Context) -> None: ...

    def number_of(self, slot: "Slot") -> int: ...


class Slot(ABC):
    has_worker = False  # which runs between attempts too
    is_reserved = False  # it keeps its lane until it is closed

    def __init__(self, host: SlotHost, key: Hashable, fenced: bool) -> None:
        self.key = key  # what it can run
        self.mark = os.urandom(containment.MARK_WIDTH // 2).hex()
        self.newest = 0  # of the attempts that it was ever given
        self._fenced = fenced
        self._peak_bytes = 0
        self._sampler = Timer(host.node.loop)
        self.lane: int | None = None
        self.retiring = False  # it takes no more
        self.closed = self.has_initializer = False
        self._host = host
        self.node, self._listener = host.node, host.listener
        self._loop = host.node.loop
        self._queue = SlotQueue(host.listener.on_split)
        self.attempts = self._queue.attempts
        self._result_files = SlotResultFiles(host.node, self.mark)
        self.keeper: KeeperHandle | None = None
        self.env: dict[bytes, bytes] = {}  # with which its newest attempt starts
        self._ready: ByteStream | None = None  # where attempts go, once they can be claimed
        self._announced = 0  # the last attempt that was reported as started
        self._was_brief = False  # the last one to end
        self._to_announce = 0  # when `_start_report_timer` fires
        self._start_report_timer = Timer(self._loop)
        self._ran_in_ranges = 0
        self._is_interrupted = False
        self._stopped = 0  # the last attempt that was told to stop
        self._context: Context | None = None  # of its attempts
        self._not_started: messages.NotStarted | None = None
        self._sent_context: object = None  # identifies the one that frames need not carry again
        self._timeout = Timer(self._loop)
        self._wait_timer = Timer(self._loop)

    @abstractmethod
    def _open(self, assign: ap.Assign, context: Context) -> KeeperHandle: ...

    @abstractmethod
    def _frame(self, assign: ap.Assign, context: Context) -> channel.Frame: ...

    @abstractmethod
    def output_path(self, stream: OutputStream) -> str | None:
        """Where the running attempt's output gathers."""

    @abstractmethod
    def _read_pending(self) -> None:
        """Reads the reports that have already arrived."""

    @abstractmethod
    def retire(self, force: bool) -> None:
        """Ends a slot that has no attempts."""

    @property
    def stuck(self) -> bool:
        return self.keeper is not None and self.keeper.stuck

    @property
    def is_starting(self) -> bool:
        return not (self._ready or self.retiring)

    @property
    def is_running(self) -> bool:
        """Its first attempt has been passed on, ahead of whatever its keeper is sent next."""
        return bool(self.attempts) and self.attempts[0].attempt <= self._announced

    def adopt(self, process: Process, then: Callable[[bool], None]) -> None:
        assert self.keeper
        self.keeper.adopt(self.attempts[0].attempt, process, then)

    def has(self, attempt: int) -> bool:
        return any(each.attempt == attempt for each in self.attempts)

    def renew_fence(self) -> None:
        if self._fenced and self.keeper and self._host.deadline is not None:
            self.keeper.send(messages.SetFence(self._host.deadline, is_boot_time=True))

    def add(self, assign: ap.Assign, context: Context) -> None:
        if self.retiring:
            self._listener.on_report(ap.Returned([assign.attempt]))
            return
        self.newest, self._context = assign.attempt + assign.count - 1, context
        while assign.count > self._queue.room:
            first, assign = self._queue.halves(assign, self._queue.room)
            self._queue.add(first, self._frame(first, context))
        self._queue.add(assign, self._frame(assign, context))
        self._loop.soon(self._advance)
        self.open(assign, context)

    def open(self, assign: ap.Assign, context: Context) -> None:
        """Starts what it takes to run such an attempt, unless that is done."""
        if not self.keeper:
            try:
                self.node.directory.check()
                shortage.renew_spares()
                self.keeper = self._open(assign, context)
                self.renew_fence()
            except OSError as error:
                self._on_not_started(messages.not_started(error))
                self.on_keeper_gone()

    def _on_not_started(self, message: messages.NotStarted) -> None:
        self._not_started = message
        self._timeout.clear()
        if message.is_shortage:
            self._host.on_shortage(printable(message.why))

    def _may_be_running(self, attempt: int) -> bool:
        """To find out, it takes back every attempt that has not begun."""
        self._take_back()
        # If a later one has begun, this one is over, and its report is on its way.
        return bool(self.attempts) and self.attempts[-1].attempt == attempt

    def stop(self, attempt: int, stop_mode: ap.StopMode) -> None:
        running = self._may_be_running(attempt)
        if stop_mode == "withdraw":
            return
        if running:
            grace_s = 0 if stop_mode == "kill" else self.attempts[-1].options.grace_s
            self._stop_running(attempt, stop_mode, grace_s)
        elif not (self.attempts or self._ready or self.retiring):
            self.retire(force=True)  # its start may be what hangs

    def _stop_running(self, attempt: int, cause: Reason, grace_s: float) -> None:
        self._timeout.clear()
        self._stopped = attempt
        self._listener.on_report(ap.Stopping(attempt, cause))
        self._interrupt(attempt, grace_s)

    def _interrupt(self, attempt: int, grace_s: float) -> None:
        assert self.keeper
        self.keeper.stop(attempt, grace_s)

    def signal(self, attempt: int, signum: int) -> None:
        if self._may_be_running(attempt):
            self._signal(attempt, signum)

    def _signal(self, attempt: int, signum: int) -> None:
        assert self.keeper
        self.keeper.send(messages.SignalMain(attempt, signum))

    def on_keeper_message(self, message: object) -> None:
        """Each kind of slot handles `KeeperHello`, `SweepingLeftovers` and `TreeEnded` itself."""
        match message:
            case messages.SignalSent(_, signum, pids) if self.attempts:
                attempt = self._signal_target().attempt
                self._listener.on_report(ap.Signalled(attempt, signum, tuple(pids)))
            case messages.SignalCaught(stops_worker=True):
                self._is_interrupted = True
            case messages.SignalCaught():
                self._listener.on_keeper_signalled()
            case messages.NotStarted():
                self._on_not_started(message)
            case messages.MemoryMeasured(attempt, size):
                self._on_measured(attempt, size)
            case messages.TreeStuck(pids=pids):
                self._take_back()
                if self.attempts:
                    self._listener.on_report(ap.Stuck(self.attempts[0].attempt, tuple(pids)))
                self._host.on_slot_changed(self)

    def _signal_target(self) -> ap.Assign:
        return self.attempts[0]

    def _measured(self) -> ap.Assign | None:
        """The attempt whose memory the slot's is."""
        return self.attempts[0] if self.attempts else None

    def _plan_sample(self) -> None:
        if head := self._measured():
            self._sampler.set(_LIMIT_SAMPLE_S if head.options.memory else _SAMPLE_S, self._sample)

    def _sample(self) -> None:
        if self.keeper and (head := self._measured()):
            self.keeper.send(messages.MeasureMemory(head.attempt, head.options.memory))

    def _on_measured(self, attempt: int, size: int) -> None:
        if not (head := self._measured()) or head.attempt != attempt:
            return
        self._peak_bytes = max(self._peak_bytes, size)
        if 0 < head.options.memory < size and self._may_be_running(attempt):
            self._stop_running(attempt, "memory", 0)
        else:
            self._plan_sample()

    def _become_ready(self, stream: ByteStream) -> None:
        self._ready = stream
        self._host.failed_starts.pop(self.key, None)
        self._host.on_slot_ready()
        self._loop.soon(self._advance)

    def _advance(self) -> None:
        """Runs once a turn: sends what is new, and starts the clocks."""
        if not self.attempts:
            return
        head = self.attempts[0]
        if self._ready:
            self._queue.send(self._ready)
            if not self._was_brief or head.options.timeout_s is not None or head.hosts:
                self._announce()
            elif head.attempt != self._to_announce:
                self._to_announce = head.attempt
                self._start_report_timer.set(_START_REPORT_DELAY_S, self._announce)
        if not self._wait_timer.is_set and self._first_waiting():
            newest = self.attempts[-1].attempt + self.attempts[-1].count - 1
            # On a busy machine ranges fall a little behind, which is no reason to move them.
            enough = self._ran_in_ranges + 1 + sum(each.count for each in self.attempts) // 4
            self._wait_timer.set(MAX_WAIT_S, lambda: self._on_waited_long(newest, enough))

    def report_start(self) -> None:
        """Of the attempt that runs, if that has been put off."""
        if self._ready:
            if any(each.count > 1 for each in self.attempts):
                self._take_back()
            self._announce()

    def _announce(self) -> None:
        head = self.attempts[0] if self.attempts else None
        if head and head.attempt > self._announced and head.count == 1:
            self._announced, self._was_brief = head.attempt, False
            self._listener.on_report(ap.Started(head.attempt))
            self._on_begun()
            if head.options.timeout_s is not None and not self.retiring:
                self._timeout.set(head.options.timeout_s, self._on_timeout)
        self._to_announce = 0

    def _first_waiting(self) -> int:
        """The first attempt that is behind another, as far as is known here, or 0."""
        if self.attempts and self._ready and self.attempts[0].count > 1:
            return self.attempts[0].attempt + 1
        return self.attempts[1].attempt if len(self.attempts) > 1 else 0

    def _on_begun(self) -> None:
        self._plan_sample()

    def _on_waited_long(self, newest: int, enough: int) -> None:
        if 0 < self._first_waiting() <= newest and self._ran_in_ranges < enough:
            self._take_back(keep=0 if self._ready else 1)
        self._advance()

    def _take_back(self, keep: int = 0) -> None:
        self._return(self._queue.take_back(keep))

    def _return(self, unclaimed: list[ap.Assign]) -> None:
        if unclaimed:
            self._sent_context = None  # the frame that carried it may never be claimed
            if not self.attempts:
                self._timeout.clear()
                self._host.on_slot_changed(self)
            self._announced = min(self._announced, unclaimed[0].attempt - 1)
            self._listener.on_report(ap.Returned([assign.attempt for assign in unclaimed]))

    def _finish(self, outcome: Outcome) -> None:
        self._timeout.clear()
        if self._peak_bytes:
            outcome.peak_bytes, self._peak_bytes = max(outcome.peak_bytes, self._peak_bytes), 0
        if self._is_interrupted:
            outcome.reason = outcome.reason or "cancel"
        assign = self.attempts.popleft()
        self._start_report_timer.clear()
        self._was_brief = outcome.wall_s < _BRIEF_S and not self.is_reserved
        if outcome.values:
            self._ran_in_ranges += assign.count
            finished = ap.Finished(assign.attempt, outcome, count=assign.count)
        else:
            finished = self._finished(
                assign.attempt, self._result_files.take(assign.attempt, outcome)
            )
        if self.attempts:
            self._loop.soon(self._advance)
            if len(self.attempts) > 3 and len(self.attempts) * outcome.wall_s > 2 * _BUSY_TURN_S:
                self._loop.stretch(_BUSY_TURN_S)
        else:
            self._host.on_slot_changed(self)
        self._listener.on_report(finished)

    def _finished(self, attempt: int, outcome: Outcome) -> ap.Finished:
        return ap.Finished(attempt, outcome)

    def _on_timeout(self) -> None:
        assert self.keeper
        head = self.attempts[0]
        unclaimed = self._queue.take_back()
        # Whoever should have claimed it is frozen, or the time was very short.
        if not self.attempts:
            self.attempts.append(unclaimed.pop(0))
            self._listener.on_report(ap.Stopping(head.attempt, "timeout"))
            self.keeper.give_up()
        elif self.attempts[-1] is head:
            self._stop_running(head.attempt, "timeout", head.options.grace_s)
        self._return(unclaimed)

    def _stop_claiming(self) -> None:
        """Afterwards the queue holds only the attempt that is running, if one is."""
        self.retiring = True
        self._timeout.clear()
        self._take_back()
        self._read_pending()
        self._host.on_slot_changed(self)

    def on_keeper_failed(self) -> None:
        if self._ready:
            self._stop_claiming()

    def on_keeper_gone(self) -> None:
        if self._ready:
            self._end(Outcome(reason="lost", error="its keeper was killed"))
        elif self._not_started:
            cause = printable(f"no keeper could start: {self._not_started.why}")
            self._fail_start(Outcome(reason="lost", error=cause))
        else:
            self._fail_start(Outcome(reason="lost", error="its keeper died as it started"))

    def _hand_back_if_short(self) -> bool:
        """After a shortage, even an attempt that was claimed has not begun."""
        if not (self._not_started and self._not_started.is_shortage):
            return False
        self.retiring = True
        unclaimed = self._queue.take_back()
        unstarted = [*self.attempts, *unclaimed]
        self.attempts.clear()
        if unstarted and unstarted[0].hosts and unstarted[0].attempt != self._stopped:
            assert self._context  # its other ranks may be running, so it cannot go back
            self._host.wait_for_slot(unstarted.pop(), self._context)
        self._return(unstarted)
        self.close()
        return True

    def _fail_start(self, outcome: Outcome, *, for_good: bool = False) -> None:
        """One bad start may be somebody's kill. Several in a row fail the job, so nothing loops."""
        if not (self._not_started or for_good):
            try:
                shortage.check_room(_ROOM_TO_START)  # an interpreter that lacks it cannot say so
            except OSError as error:
                self._on_not_started(messages.not_started(error))
        if self._hand_back_if_short():
            return
        self.retiring = True
        unclaimed = self._queue.take_back()
        if unclaimed:
            failures = self._host.failed_starts.pop(self.key, 0) + 1
            if for_good or failures >= _MAX_FAILED_STARTS:
                if unclaimed[0].count > 1:
                    unclaimed[:1] = self._queue.halves(unclaimed[0], 1)
                self.attempts.append(unclaimed.pop(0))
            else:
                self._host.failed_starts[self.key] = failures
        self._return(unclaimed)
        self._end(outcome)

    def _end(self, outcome: Outcome) -> None:
        """The tree is empty and the slot is over. The outcome is that of its running attempt."""
        self._read_pending()
        if self._hand_back_if_short():
            return
        self._stop_claiming()
        while self.attempts:
            attempt = self.attempts[0].attempt
            if outcome.value is None:
                with suppress(FileNotFoundError):
                    os.unlink(f"{self.node.blobs}/{attempt}.result")
            self._finish(self._with_partial_output(attempt, outcome))
        self.close()

    def _with_partial_output(self, attempt: int, outcome: Outcome) -> Outcome:
        return self._host.partial_output(attempt, outcome)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = self.retiring = True
        for timer in (self._timeout, self._wait_timer, self._start_report_timer, self._sampler):
            timer.clear()
        self._queue.close()
        if self.keeper:
            self.keeper.close()
        self._host.on_slot_changed(self)
