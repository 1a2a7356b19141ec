"""Distinguishes a job that ran to its own end from one that was signalled along with its node.

Slurm and process managers signal every process in no set order. A job may exit, with any status,
before its agent has had the signal. So the report of an end is delayed for a moment, and turns into
a cancel if the node was being ended meanwhile. It reaches the spool only after that.

The delay is a fraction of the job's run time, as a longer job is likelier to be hit, and loses
less by waiting. It costs the slot nothing: `Exited` has the controller send the lane's next job at
once. The reports of one lane stay in order.
"""

import signal
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from sexton.agent.attempts import SlotReport, attempt_of, is_warm
from sexton.model.jobs import Reason
from sexton.model.tasks import Call
from sexton.protocol import agent as ap
from sexton.wire.loop import Loop, Timer

MAX_DELAY_S = 0.2
_MIN_DELAY_S = 0.001  # one below this is left out
# How long after a warning the agent's own signal may come.
WARNING_S = 2.0
_SIGNALLED_STATUSES = frozenset(
    status
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
    for status in (-signum, 128 + signum)
)
# The reasons with which a job ends by itself.
_OWN_REASONS = (None, "exit", "signal", "exception")


class DelayShares(NamedTuple):
    """The delay as a fraction of the run time."""

    command: float
    call: float
    alone: float  # of a job that no other may follow in its lane, so that its slot does wait


LOCAL = DelayShares(0.2, 0.05, 0.05)
REMOTE = DelayShares(0.5, 0.5, 0.1)


class _DelayedReport(Struct):
    report: SlotReport
    due: float
    is_own_end: bool = False
    is_suspect: bool = False  # a signal to the agent alone is enough to call it interrupted


class Interruptions:
    def __init__(
        self,
        loop: Loop,
        running: Callable[[int], ap.Assign | None],
        deliver: Callable[[SlotReport], None],
        send: Callable[[ap.Exited], None],
        close_lane: Callable[[int], None],
        shares: DelayShares,
    ) -> None:
        self._loop = loop
        self._send = send
        self._close_lane = close_lane
        self._running = running
        self._deliver = deliver
        self._shares = shares
        self.reason: Reason = "cancel"  # of a job that was signalled with its node
        self._ending: set[int] = set()
        self._in_allocation = False
        self._warned_until = 0.0
        self._lanes: dict[int, deque[_DelayedReport]] = {}
        self._began: dict[int, float] = {}
        self._stopping: set[int] = set()  # their first cause is known
        self._interrupted: set[int] = set()
        self._timer = Timer(loop)
        self._due = 0.0

    def end_on(self, *signals: int) -> None:
        """Adds to the signals on which this agent leaves."""
        self._ending.update(signals)

    def expect_slurm(self) -> None:
        """Slurm sends SIGCONT to all of an allocation's processes before any gets SIGTERM."""
        self._in_allocation = True
        self._loop.on_signal(signal.SIGCONT, self.warn)

    def warn(self) -> None:
        """A signal that is meant for every process may be on its way to the agent."""
        self._warned_until = self._loop.time() + WARNING_S

    def mark_running(self) -> None:
        """The jobs that run were signalled that time is short. They go on, but end cancelled."""
        self._interrupted.update(self._began)
        for waiting in self._lanes.values():
            for each in waiting:
                if each.is_own_end:
                    self._cancel(each.report)

    def report(self, report: SlotReport) -> None:
        delay_s = self._delay_s(report)
        if self._interrupted and delay_s is not None and attempt_of(report) in self._interrupted:
            self._cancel(report)
        if not (delay_s or self._lanes):
            self._deliver(report)
            return
        attempt = attempt_of(report)
        assign = self._running(attempt)
        if assign is None or not (delay_s or assign.lane in self._lanes):  # None is a hook
            self._deliver(report)
            return
        delayed = _DelayedReport(report, self._loop.time() + (delay_s or 0), delay_s is not None)
        delayed.is_suspect = self._in_allocation or self._is_signalled() or _looks_signalled(report)
        self._lanes.setdefault(assign.lane, deque()).append(delayed)
        if type(report) is ap.Finished and assign.count == 1:
            self._send(ap.Exited(attempt))
        elif type(report) is ap.Returned and not is_warm(assign):
            self._close_lane(assign.lane)
        self._deliver_at(delayed.due)

    def _delay_s(self, report: SlotReport) -> float | None:
        """None unless it first reports an end that the job seems to have reached by itself."""
        if type(report) is ap.Finished:
            self._began.pop(report.attempt, None)
            if report.attempt in self._stopping:
                self._stopping.remove(report.attempt)
            elif report.outcome.reason in _OWN_REASONS:
                return self._delay_after(report, report.outcome.wall_s)
        elif type(report) is ap.Started:
            self._began[report.attempt] = self._loop.time()
        elif type(report) is ap.Stopping and report.attempt not in self._stopping:
            self._stopping.add(report.attempt)
            if report.cause in _OWN_REASONS:
                now = self._loop.time()
                return self._delay_after(report, now - self._began.get(report.attempt, now))
        elif type(report) is ap.Returned:
            self._stopping.difference_update(report.attempts)
            for attempt in report.attempts:
                self._began.pop(attempt, None)
        return None

    def _delay_after(self, report: ap.Finished | ap.Stopping, run_s: float) -> float:
        if _looks_signalled(report) or self._is_warned() or self._is_signalled():
            return MAX_DELAY_S
        if run_s < _MIN_DELAY_S or not (assign := self._running(report.attempt)):
            return 0
        shares, options = self._shares, assign.options
        share = shares.call if type(assign.task) is Call else shares.command
        holds_device = assign.devices and not options.keep_warm
        if holds_device or assign.hosts or options.files or options.fetch:
            share = shares.alone
        return min(share * run_s, MAX_DELAY_S) if share * run_s >= _MIN_DELAY_S else 0

    def _is_signalled(self) -> bool:
        return not self._ending.isdisjoint(self._loop.caught)

    def _is_warned(self) -> bool:
        if self._in_allocation and signal.SIGCONT in self._loop.caught:
            self._loop.caught.remove(signal.SIGCONT)  # its callback may come later in this turn
            self.warn()
        return bool(self._warned_until) and self._loop.time() < self._warned_until

    def _deliver_at(self, due: float) -> None:
        if not self._timer.is_set or due < self._due:
            self._due = due
            self._timer.set(due - self._loop.time(), self._deliver_due)

    def _deliver_due(self) -> None:
        now, is_warned, is_signalled = self._loop.time(), self._is_warned(), self._is_signalled()
        for lane, waiting in list(self._lanes.items()):
            while waiting:
                first = waiting[0]
                if first.is_own_end:
                    if is_signalled and (is_warned or first.is_suspect):
                        self._cancel(first.report)
                    elif is_warned or now < first.due:
                        self._deliver_at(first.due if now < first.due else now + MAX_DELAY_S)
                        break
                self._deliver(waiting.popleft().report)
            else:
                del self._lanes[lane]

    def _cancel(self, report: SlotReport) -> None:
        if type(report) is ap.Stopping:
            report.cause = self.reason
        elif type(report) is ap.Finished:
            report.outcome.reason = self.reason


def _looks_signalled(report: SlotReport) -> bool:
    return type(report) is ap.Finished and report.outcome.returncode in _SIGNALLED_STATUSES
