"""The agent's side of its protocol with the controller. It keeps these true:

- An attempt is in the spool before it starts, and stays there until its end is acknowledged.
- All that is held is sent again on every connection.
- A job that may be rerun elsewhere is fenced: its keeper ends it before the controller's count of
  the lease can have run out. The agent's count starts when it sent what was last answered, and
  includes any time for which its machine was suspended.

Clock, spool, connection and processes are all handed in, so the simulator runs this very code.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Literal, Protocol

from msgspec import Struct, structs

from sexton.agent.attempts import AttemptReport, AttemptRunner, Split, is_warm
from sexton.agent.spool import Spool, SpoolAdd, SpoolRecord, SpoolRemove
from sexton.agent.time_limit import TimeLimit
from sexton.model.jobs import CANCELLING, Context, Outcome
from sexton.model.nodes import NodeInfo
from sexton.model.tasks import JobValues
from sexton.model.time_limits import Deadlines
from sexton.protocol import agent as ap
from sexton.wire.connection import Peer
from sexton.wire.loop import Callback, Loop, Timer

# As fractions of the lease.
_PING = 0.1
_RECONNECT = 0.4
_FENCE = 0.8
_MAX_PING_S = 15.0
_WELCOME_TIMEOUT_S = 30.0  # for the first answer, before which it knows no lease
_RETRY_S = 0.5
_MAX_RETURNED_LANES = 4096
# How long an agent that is leaving waits for a sign that its last reports are being taken.
_LEAVE_TIMEOUT_S = 10.0
_LOCAL_LEAVE_TIMEOUT_S = 0.3  # with no controller; the spool is at hand for the next one
_LeaveMode = Literal["drain", "cancel", "kill"]


class SessionListener(Protocol):
    on_left: Callable[[bool], None]  # after the last message; False if a process is stuck

    def on_request(self, message: ap.ToAgent) -> None:
        """A message that is about neither attempts nor the lease."""

    def on_fetched(self, outcome: Outcome) -> None:
        """The controller has its own copy of this outcome's files."""


class SpooledAttempt(Struct, gc=False):
    job: int
    reports: list[ap.Report]
    lane: int = 0  # of one that an earlier agent left, or whose lane need not keep its order
    signals: int = 0
    is_preempted: bool = False

    def add(self, report: ap.Report) -> None:
        """Pids that are no longer stuck must not be sent again."""
        if type(report) is ap.Signalled:
            self.signals += 1
        elif self.reports and type(report) in (ap.Stuck, ap.Finished):
            self.reports = [each for each in self.reports if type(each) is not ap.Stuck]
        self.reports.append(report)

    @property
    def finished(self) -> ap.Finished | None:
        return next((each for each in self.reports if type(each) is ap.Finished), None)

    @property
    def is_over(self) -> bool:
        last = self.reports[-1] if self.reports else None
        return type(last) is ap.Cleaned or (type(last) is ap.Finished and not last.housekeeping)


def _blame_preemption(report: ap.Report) -> None:
    if type(report) is ap.Stopping and report.cause in CANCELLING:
        report.cause = "preempted"
    elif type(report) is ap.Finished and report.outcome.reason in CANCELLING:
        report.outcome.reason = "preempted"


class Session:
    def __init__(
        self,
        loop: Loop,
        info: NodeInfo,
        spool: Spool | None,
        earlier: list[SpoolRecord],
        replaces: str | None,
        make_attempts: Callable[[Callable[[AttemptReport], None], Callback], AttemptRunner],
        listener: SessionListener,
    ) -> None:
        """`earlier` are the records that the last agent left, and `replaces` its spool's name."""
        self._loop = loop
        self._info = info
        self._spool = spool
        self._listener = listener
        self.attempts = make_attempts(self.report, self._check_leaving)
        self.held: dict[int, SpooledAttempt] = {}
        self._counts: dict[int, int] = {}  # of the ranges among them
        self.peer: Peer | None = None
        self.replaces = replaces
        self._time_limit: TimeLimit | None = None
        self._is_preempted = False
        self.lease_s: float | None = None
        self.leaving: ap.Leaving | None = None
        self.has_joined = False
        self._shortage = ap.Shortage("")
        self._on_silence: Callback | None = None
        self._contexts: dict[int, Context] = {}
        self._unrecorded: dict[int, tuple[ap.Assign, Context]] = {}
        self._values: dict[int, JobValues] = {}  # for the next assignment
        self._returned_lanes: dict[int, None] = {}
        self._records: list[SpoolRecord] = []
        self._outbox: list[ap.FromAgent] = []
        self._joined_at = self._renewed_at = 0.0
        self._force = False
        self._orderly = True
        self._clean: bool | None = None  # set once the slots are closed
        self._closing = False
        self._pinger, self._retry, self._leave_timer = Timer(loop), Timer(loop), Timer(loop)
        for record in earlier:
            self._replay(record)
        self._unrecovered = [each for each in sorted(self.held) if not self.held[each].is_over]

    def _replay(self, record: SpoolRecord) -> None:
        if isinstance(record, SpoolAdd):
            self.held |= {attempt: SpooledAttempt(job, []) for attempt, job in record.attempts}
            for attempt, _ in record.attempts:
                self._set_count(attempt, record.counts.get(attempt, 1))
        elif isinstance(record, SpoolRemove):
            for attempt in record.attempts:
                self._forget(attempt)
        elif held := self.held.get(record.attempt):
            held.add(record)

    def _set_count(self, attempt: int, count: int) -> None:
        if count > 1:
            self._counts[attempt] = count
        else:
            self._counts.pop(attempt, None)

    def _forget(self, attempt: int) -> SpooledAttempt | None:
        self._counts.pop(attempt, None)
        return self.held.pop(attempt, None)

    def _added(self, attempts: Collection[int]) -> SpoolAdd:
        counts = {each: self._counts[each] for each in attempts if each in self._counts}
        return SpoolAdd([(each, self.held[each].job) for each in attempts], counts)

    def _reports(self) -> list[ap.Report]:
        """In the order of each lane."""
        return [report for attempt in sorted(self.held) for report in self.held[attempt].reports]

    def all_records(self) -> list[SpoolRecord]:
        return [self._added(self.held), *self._reports()]

    def every_id(self, attempts: Iterable[int]) -> list[int]:
        """Of these attempts that it holds, with those of all the calls of a range."""
        return [each + at for each in attempts for at in range(self._counts.get(each, 1))]

    def recover(self, survivors: tuple[int, ...]) -> None:
        """Takes up what the last agent left, once no process of it is left but the survivors."""
        for attempt in self._unrecovered:
            held = self.held[attempt]
            if survivors:
                self.report(ap.Stuck(attempt, survivors))
            else:
                self.attempts.recover(attempt, held.job, finished=bool(held.finished))
        if not survivors:
            self._unrecovered = []

    def connect(self, peer: Peer, on_silence: Callback | None) -> None:
        """`on_silence` is to drop the connection. Only a remote agent needs one."""
        self.peer, self._on_silence = peer, on_silence
        self._outbox.clear()
        self._values = {}
        self._returned_lanes.clear()
        self._joined_at = self._loop.boot_time()
        join = ap.Join(
            structs.replace(self._info), self.every_id(self.held), bool(self.leaving), self.replaces
        )
        if self._time_limit:
            join.left_s, join.grace_s = self._time_limit.last_start_s(), self._time_limit.grace_s
        standing = [each for each in (self.leaving, self._shortage) if each and each.why]
        peer.send([join, *standing, *self._reports()])
        self._plan_ping()

    def disconnect(self) -> None:
        if self.peer:  # a failed attempt to connect is no reason to wait again
            self._leave_timer.clear()
        self.peer = None
        self._pinger.clear()
        self._check_leaving()

    def receive(self, messages: list[ap.ToAgent]) -> None:
        if self._is_silent():  # it was frozen, and these may be from before it was presumed lost
            self._drop_connection()
            return
        for message in messages:
            if type(message) is ap.Assign:
                self._on_assign(message)
            elif type(message) is ap.Acknowledge:
                self._on_acknowledge(message.attempts)
            elif isinstance(message, ap.DefineContext):
                if message.forget_others:
                    self._contexts.clear()
                self._contexts[message.context.id] = message.context
            elif isinstance(message, ap.MoreValues):
                self._values |= message.values
            elif isinstance(message, ap.StopAttempt):
                self._on_stop(message)
            elif isinstance(message, ap.SignalAttempt):
                self.attempts.signal(message.attempt, message.signal)
            elif isinstance(message, ap.StopHousekeeping):
                self.attempts.stop_housekeeping(message.attempt)
            elif isinstance(message, ap.Welcome):
                self.lease_s = message.lease_s
                self._renew(self._joined_at)
                self.has_joined = True
                self._plan_ping()
            elif isinstance(message, ap.Ping):
                self._renew(message.sent_at)
            elif isinstance(message, ap.Leave):
                self.leave(message.stop_mode, "it was told to")
            else:
                self._leave_timer.clear()
                self._check_leaving()
                self._listener.on_request(message)

    def _renew(self, sent_at: float) -> None:
        if self.lease_s and sent_at >= self._renewed_at:
            self._renewed_at = sent_at
            self.attempts.fence(sent_at + _FENCE * self.lease_s)

    def _is_silent(self) -> bool:
        if self.lease_s is None:
            return False
        since = max(self._renewed_at, self._joined_at)
        return self._loop.boot_time() > since + _RECONNECT * self.lease_s

    def _drop_connection(self) -> None:
        assert self._on_silence
        self._on_silence()

    def _plan_ping(self) -> None:
        if self.lease_s:
            self._pinger.set(min(_PING * self.lease_s, _MAX_PING_S), self._ping)
        elif self.attempts.is_remote and not self.has_joined:
            self._pinger.set(_WELCOME_TIMEOUT_S, self._drop_connection)
        else:
            self._pinger.clear()

    def _ping(self) -> None:
        if self._is_silent():
            self._drop_connection()
        elif self.peer:
            self.peer.send([ap.Ping(self._loop.boot_time())])
            self._plan_ping()

    def _on_assign(self, assign: ap.Assign) -> None:
        if self._values:
            assign.values, self._values = self._values | (assign.values or {}), {}
        # A node that is draining waits for its actors, so they must go on taking calls.
        limit, options = self._time_limit, assign.options
        is_late = self.leaving or (limit and not limit.admit(options.grace_s))
        if (is_late and not options.actor) or assign.lane in self._returned_lanes:
            self.send(ap.Returned(list(range(assign.attempt, assign.attempt + assign.count))))
        elif assign.attempt not in self.held:
            lane = 0 if is_warm(assign) else assign.lane
            self.held[assign.attempt] = SpooledAttempt(assign.job, [], lane)
            self._set_count(assign.attempt, assign.count)
            self._unrecorded[assign.attempt] = assign, self._contexts[assign.context]
            self._loop.soon(self._flush)

    def _on_acknowledge(self, attempts: list[int]) -> None:
        for attempt in attempts:
            held = self._forget(attempt)
            if self.lease_s and held and held.finished:
                self._listener.on_fetched(held.finished.outcome)
        if self._spool:
            self._records.append(SpoolRemove(attempts))  # it can wait for the next write
        self._leave_timer.clear()
        self._check_leaving()

    def _on_stop(self, stop: ap.StopAttempt) -> None:
        ids = range(stop.attempt, stop.attempt + stop.count)
        self.single_out(ids)
        for attempt in ids:
            self._stop(attempt, stop.stop_mode)

    def single_out(self, ids: range | None = None) -> None:
        """If one of these attempts, or of any, runs in a range, it becomes one of its own.

        The calls before it are reported, and those behind it go back.
        """
        for first, count in list(self._counts.items()):
            if ids is None or (first < ids.stop and ids.start < first + count):
                self._stop(first, "withdraw")

    def single_out_job(self, job: int) -> None:
        for first, count in list(self._counts.items()):
            if first in self.held and 0 <= job - self.held[first].job < count:
                self._stop(first, "withdraw")

    def on_split(self, split: Split) -> None:
        first, rest = split.first, split.rest
        self.held[rest.attempt] = structs.replace(
            self.held[first.attempt], job=rest.job, reports=[]
        )
        self._set_count(first.attempt, first.count)
        self._set_count(rest.attempt, rest.count)
        self._records.append(self._added((first.attempt, rest.attempt)))
        self.attempts.on_split(split)

    def _stop(self, attempt: int, stop_mode: ap.StopMode) -> None:
        if self._unrecorded.pop(attempt, None):
            self.report(ap.Returned([attempt]))
        else:
            self.attempts.stop(attempt, stop_mode)

    def close_lane(self, lane: int) -> None:
        """Returns the lane's later attempts, which would overtake those that were returned."""
        self._returned_lanes[lane] = None
        if len(self._returned_lanes) > _MAX_RETURNED_LANES:
            del self._returned_lanes[next(iter(self._returned_lanes))]

    def report(self, report: AttemptReport) -> None:
        if isinstance(report, ap.Returned):
            self._records.append(SpoolRemove(returned := report.attempts))
            report = ap.Returned(self.every_id(returned))
            for attempt in returned:
                self.close_lane(self.held[attempt].lane)
                self._forget(attempt)
        else:
            held = self.held[report.attempt]
            if report.attempt in self._counts and isinstance(report, ap.Finished | ap.Cleaned):
                report.count = self._counts[report.attempt]
            if type(report) is ap.Signalled:
                report.index = held.signals
            elif held.is_preempted or self._is_preempted:
                _blame_preemption(report)
            held.add(report)
            self._records.append(report)
        self.send(report)

    def set_shortage(self, why: str) -> None:
        if why != self._shortage.why:
            self._shortage = ap.Shortage(why)
            self.send(self._shortage)

    def send(self, message: ap.FromAgent) -> None:
        """It is sent after all earlier reports, once those are in the spool."""
        self._outbox.append(message)
        self._loop.soon(self._flush)

    def _flush(self) -> None:
        starting = self._unrecorded
        try:
            if self._spool:
                added = [self._added(starting)] if starting else []
                self._spool.append([*added, *self._records], self.all_records)
            self._records, self._unrecorded = [], {}
        except OSError:
            # Nothing starts. Reports go all the same: at worst, a crash makes their jobs lost.
            starting = {}
            self._retry.set(_RETRY_S, self._flush)
        outbox, self._outbox = self._outbox, []
        if outbox and self.peer:
            self.peer.send(outbox)
        for assign, context in starting.values():
            if assign.lane in self._returned_lanes:
                self.report(ap.Returned([assign.attempt]))
            else:
                self.attempts.start(assign, context)
        self._check_leaving()

    def leave_by(self, deadlines: Deadlines) -> None:
        """Call it before the first connection."""
        self._time_limit = TimeLimit(self._loop, deadlines, self._preempt_those)
        leave = partial(self.preempt, why="its time limit is near", is_time_up=True)
        Timer(self._loop).set(deadlines.stop_s, partial(leave, "cancel"))
        Timer(self._loop).set(deadlines.kill_s, partial(leave, "kill"))

    def _preempt_those(self, grace_s: float) -> None:
        self.single_out()
        unstarted = [assign for assign, _ in self._unrecorded.values()]
        for assign in reversed(self.attempts.assigns() + unstarted):
            if assign.options.grace_s == grace_s and assign.attempt in self.held:
                self.held[assign.attempt].is_preempted = True
                self._stop(assign.attempt, "cancel")

    def preempt(self, stop_mode: _LeaveMode, why: str, is_time_up: bool = False) -> None:
        """Leaves because its allocation is ending, which none of its jobs' owners has asked for."""
        self._is_preempted = True
        self.leave(stop_mode, why, is_time_up=is_time_up)

    def leave(
        self, stop_mode: _LeaveMode, why: str, orderly: bool = True, is_time_up: bool = False
    ) -> None:
        """A later call may be harsher. It is not `orderly` if it only cleans up after a death."""
        if not self.leaving:
            self.leaving, self._orderly = ap.Leaving(why, is_time_up), orderly
            self.send(self.leaving)
        for attempt in list(self._unrecorded):
            self._stop(attempt, "withdraw")
        self.single_out()
        if stop_mode == "kill" and not self._force:
            self._force = True
            if self._closing and self._clean is None:
                self.attempts.close(True, self._on_closed)
        self.attempts.stop_all("withdraw" if stop_mode == "drain" else stop_mode)
        self._check_leaving()

    def _check_leaving(self) -> None:
        if self.leaving:
            self._loop.soon(self._continue_leaving)

    def _continue_leaving(self) -> None:
        if not self._closing and self.attempts.has_only_stuck():
            self._closing = True
            self.attempts.close(self._force, self._on_closed)
        elif self._clean is None or self._outbox:
            return
        elif not any(held.finished and held.is_over for held in self.held.values()):
            self._finish_leaving()
        elif not self._leave_timer.is_set:
            timeout_s = _LEAVE_TIMEOUT_S if self.peer or self.lease_s else _LOCAL_LEAVE_TIMEOUT_S
            self._leave_timer.set(timeout_s, self._finish_leaving)

    def _on_closed(self, clean: bool) -> None:
        self._clean = clean and not self._unrecovered
        self._check_leaving()

    def _finish_leaving(self) -> None:
        clean, self._clean = self._clean, None
        if clean is not None:
            self.send(ap.Left(self._orderly or not clean))
            self._flush()
            self._listener.on_left(clean)
