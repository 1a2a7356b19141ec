"""An agent's side of its dealings with the controller. It keeps these true:

- An attempt is in the spool before it starts, and stays there until its end is acknowledged.
- All that is held is said again on every connection.
- A job that may be rerun elsewhere is fenced: its keeper ends it before the controller's count of
  the lease can have run out. The agent's count starts when it sent what was last answered.

Clock, spool, connection and processes are all handed in, so the simulator runs this very code.
"""

from collections.abc import Callable
from typing import Literal, Protocol

from msgspec import Struct, structs

from sexton.agent.attempts import AttemptRunner
from sexton.agent.spool import Record, SpoolAdd, SpoolRemove
from sexton.model.jobs import Context, Outcome
from sexton.model.nodes import NodeInfo
from sexton.protocol import agent as ap
from sexton.wire.connection import Peer
from sexton.wire.loop import Callback, Loop, Timer

# As parts of the lease.
_PING = 0.1
_REDIAL = 0.4
_FENCE = 0.8
_MAX_PING_S = 15.0
_WELCOME_S = 30.0  # for the first answer, before which it knows no lease
_RETRY_S = 0.5
# How long an agent that is leaving waits for a sign that its last reports are being taken.
_PATIENCE_S = 10.0
_LOCAL_PATIENCE_S = 0.3  # with no controller; the spool is at hand for the next one


class Spool(Protocol):
    def append(self, records: list[Record], everything: Callable[[], list[Record]]) -> None:
        """Raises OSError, having kept none of them."""


class SpooledAttempt(Struct, gc=False):
    job: int
    reports: list[ap.Report]
    signals: int = 0

    def add(self, report: ap.Report) -> None:
        """Pids that are no longer stuck must not be said again."""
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


class Session:
    def __init__(
        self,
        loop: Loop,
        info: NodeInfo,
        spool: Spool | None,
        stages: AttemptRunner,
        earlier: list[Record],
    ) -> None:
        self._loop = loop
        self._offer = info
        self._spool = spool
        self._stages = stages
        stages.report, stages.on_change = self.report, self._review
        self.held: dict[int, SpooledAttempt] = {}
        self.peer: Peer | None = None
        self.replaces: str | None = None
        self.ends_at: float | None = None
        self.lease_s: float | None = None
        self.leaving: ap.Leaving | None = None
        self.has_joined = False
        self.after_joining: Callback = lambda: None
        self.on_other: Callable[[ap.ToAgent], None] = lambda message: None
        self.on_forget: Callable[[Outcome], None] = lambda outcome: None
        self.on_silence: Callback = lambda: None
        self.on_left: Callable[[bool], None] = lambda clean: None
        self._contexts: dict[int, Context] = {}
        self._unrecorded: dict[int, tuple[ap.Assign, Context]] = {}
        self._records: list[Record] = []
        self._outbox: list[ap.FromAgent] = []
        self._joined_at = self._renewed_at = 0.0
        self._force = False
        self._orderly = True
        self._clean: bool | None = None  # set once the slots are closed
        self._closing = False
        self._pinger, self._retry, self._patience = Timer(loop), Timer(loop), Timer(loop)
        for record in earlier:
            self._replay(record)
        self._orphans = [attempt for attempt, held in self.held.items() if not held.is_over]

    def _replay(self, record: Record) -> None:
        if isinstance(record, SpoolAdd):
            self.held |= {attempt: SpooledAttempt(job, []) for attempt, job in record.attempts}
        elif isinstance(record, SpoolRemove):
            for attempt in record.attempts:
                self.held.pop(attempt, None)
        elif held := self.held.get(record.attempt):
            held.add(record)

    def _everything(self) -> list[Record]:
        took = SpoolAdd([(attempt, held.job) for attempt, held in self.held.items()])
        return [took, *(report for held in self.held.values() for report in held.reports)]

    def recover(self, survivors: tuple[int, ...]) -> None:
        """Takes up what the last agent left, once no process of it is left but the survivors."""
        for attempt in self._orphans:
            held = self.held[attempt]
            if survivors:
                self.report(ap.Stuck(attempt, survivors))
            else:
                self._stages.recover(attempt, held.job, finished=bool(held.finished))
        if not survivors:
            self._orphans = []

    def connect(self, peer: Peer) -> None:
        self.peer = peer
        self._outbox.clear()
        self._joined_at = now = self._loop.time()
        left_s = None if self.ends_at is None else self.ends_at - now
        join = ap.Join(
            structs.replace(self._offer), list(self.held), bool(self.leaving), self.replaces, left_s
        )
        reports = [report for held in self.held.values() for report in held.reports]
        peer.send([join, *([self.leaving] if self.leaving else []), *reports])
        self._plan_ping()

    def disconnect(self) -> None:
        if self.peer:  # a dial that failed is no reason to wait anew
            self._patience.clear()
        self.peer = None
        self._pinger.clear()
        self._review()

    def receive(self, messages: list[ap.ToAgent]) -> None:
        if self._is_silent():  # it was frozen, and these may be from before it was written off
            self.on_silence()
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
            elif isinstance(message, ap.StopAttempt):
                self._stop(message.attempt, message.stop_mode)
            elif isinstance(message, ap.SignalAttempt):
                self._stages.signal(message.attempt, message.signal)
            elif isinstance(message, ap.StopHousekeeping):
                self._stages.stop_housekeeping(message.attempt)
            elif isinstance(message, ap.Welcome):
                self.lease_s = message.lease_s
                self._renew(self._joined_at)
                self.has_joined = True
                self._plan_ping()
                self.after_joining()
            elif isinstance(message, ap.Ping):
                self._renew(message.sent_at)
            elif isinstance(message, ap.Leave):
                self.leave(message.stop_mode, "it was told to")
            else:
                self._patience.clear()
                self._review()
                self.on_other(message)

    def _renew(self, sent_at: float) -> None:
        if self.lease_s and sent_at >= self._renewed_at:
            self._renewed_at = sent_at
            self._stages.fence(sent_at + _FENCE * self.lease_s)

    def _is_silent(self) -> bool:
        since = max(self._renewed_at, self._joined_at)
        return self.lease_s is not None and self._loop.time() > since + _REDIAL * self.lease_s

    def _plan_ping(self) -> None:
        if self.lease_s:
            self._pinger.set(min(_PING * self.lease_s, _MAX_PING_S), self._ping)
        elif self._stages.is_remote and not self.has_joined:
            self._pinger.set(_WELCOME_S, self.on_silence)
        else:
            self._pinger.clear()

    def _ping(self) -> None:
        if self._is_silent():
            self.on_silence()
        elif self.peer:
            self.peer.send([ap.Ping(self._loop.time())])
            self._plan_ping()

    def _on_assign(self, assign: ap.Assign) -> None:
        if self.leaving:
            self.say(ap.Returned([assign.attempt]))
        elif assign.attempt not in self.held:
            self.held[assign.attempt] = SpooledAttempt(assign.job, [])
            self._unrecorded[assign.attempt] = assign, self._contexts[assign.context]
            self._loop.soon(self._flush)

    def _on_acknowledge(self, attempts: list[int]) -> None:
        for attempt in attempts:
            held = self.held.pop(attempt, None)
            if self.lease_s and held and held.finished:
                self.on_forget(held.finished.outcome)
        if self._spool:
            self._records.append(SpoolRemove(attempts))  # it can wait for the next write
        self._patience.clear()
        self._review()

    def _stop(self, attempt: int, stop_mode: ap.StopMode) -> None:
        if self._unrecorded.pop(attempt, None):
            self.report(ap.Returned([attempt]))
        else:
            self._stages.stop(attempt, stop_mode)

    def report(self, report: ap.Report | ap.Returned) -> None:
        if isinstance(report, ap.Returned):
            for attempt in report.attempts:
                del self.held[attempt]
            self._records.append(SpoolRemove(report.attempts))
        else:
            held = self.held[report.attempt]
            if type(report) is ap.Signalled:
                report.index = held.signals
            held.add(report)
            self._records.append(report)
        self.say(report)

    def say(self, message: ap.FromAgent) -> None:
        """It goes after all that was reported before it."""
        self._outbox.append(message)
        self._loop.soon(self._flush)

    def _flush(self) -> None:
        starting = self._unrecorded
        try:
            if self._spool:
                took = [SpoolAdd([(each.attempt, each.job) for each, _ in starting.values()])]
                self._spool.append(took * bool(starting) + self._records, self._everything)
            self._records, self._unrecorded = [], {}
        except OSError:
            # Nothing starts. Reports go all the same: at worst, a crash makes their jobs lost.
            starting = {}
            self._retry.set(_RETRY_S, self._flush)
        outbox, self._outbox = self._outbox, []
        if outbox and self.peer:
            self.peer.send(outbox)
        for assign, context in starting.values():
            self._stages.start(assign, context)
        self._review()

    def leave(
        self,
        stop_mode: Literal["drain", "cancel", "kill"],
        why: str,
        orderly: bool = True,
        is_time_up: bool = False,
    ) -> None:
        """A later call may be harsher. `orderly` is False if it only clears up after a death."""
        if not self.leaving:
            self.leaving, self._orderly = ap.Leaving(why, is_time_up), orderly
            self.say(self.leaving)
        for attempt in list(self._unrecorded):
            self._stop(attempt, "withdraw")
        if stop_mode == "kill" and not self._force:
            self._force = True
            if self._closing and self._clean is None:
                self._stages.close(True, self._on_closed)
        self._stages.stop_all("withdraw" if stop_mode == "drain" else stop_mode)
        self._review()

    def _review(self) -> None:
        if self.leaving:
            self._loop.soon(self._wind_up)

    def _wind_up(self) -> None:
        if not self._closing and self._stages.is_quiet():
            self._closing = True
            self._stages.close(self._force, self._on_closed)
        elif self._clean is None or self._outbox:
            return
        elif not any(held.finished and held.is_over for held in self.held.values()):
            self._go()
        elif not self._patience.is_set:
            hopeless = not self.peer and not self.lease_s
            self._patience.set(_LOCAL_PATIENCE_S if hopeless else _PATIENCE_S, self._go)

    def _on_closed(self, clean: bool) -> None:
        self._clean = clean and not self._orphans
        self._review()

    def _go(self) -> None:
        clean, self._clean = self._clean, None
        if clean is not None:
            self.say(ap.Left(self._orderly or not clean))
            self._flush()
            self.on_left(clean)
