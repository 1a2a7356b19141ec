"""The controller's end of an agent's connection."""

import os
from collections import deque
from functools import partial
from typing import TYPE_CHECKING

from msgspec import structs

from sexton.controller.requests.context import RequestContext
from sexton.core import call_ranges, events, gangs, nodes
from sexton.core.state import Attempt
from sexton.model.groups import Span, merged
from sexton.model.jobs import Context, Outcome
from sexton.model.tasks import JobValues
from sexton.model.units import printable
from sexton.protocol import agent as ap
from sexton.protocol.client import Progressed
from sexton.store.transfer import Fetcher, read_piece
from sexton.wire.connection import Peer
from sexton.wire.loop import Timer

if TYPE_CHECKING:
    from sexton.controller.handlers.nested import NestedHandler

_MAX_CONTEXTS = 64
_VALUES_PER_FRAME_BYTES = 1 << 20
# How long the files of a killed attempt may take to arrive.
_AFTER_KILL_S = 5.0
_REPORTS = ap.Report.__args__
_ENDS = (ap.Finished, ap.Cleaned)


class AgentHandler:
    def __init__(
        self, ctx: RequestContext, peer: Peer, lease_s: float | None, opened_at: float = 0.0
    ) -> None:
        """An agent with a lease is remote: its files are not ours."""
        self._ctx, self._cluster, self._apply = ctx, ctx.cluster, ctx.apply
        self._loop, self._outbox = ctx.controller.loop, ctx.controller.outbox
        self._store = ctx.controller.store
        self._peer = peer
        self._lease_s = lease_s
        self._opened_at = opened_at
        self.name = ""
        self.closed = False
        self._tunnels: dict[int, NestedHandler] = {}
        self._unsent: list[ap.ToAgent] = []
        self._searched = 0  # of those, for stops
        self._acknowledged: list[int] = []
        self._defined: set[int] = set()
        # For each lane, the reports that wait for the first one's files, so that order is kept.
        self._delayed: dict[int, deque[ap.Report]] = {}
        self._fetcher = Fetcher(self._loop, self._store.directory)
        self._fetcher.connect(peer)

    def send(self, message: ap.ToAgent, context: Context | None = None) -> None:
        """It leaves after the next commit."""
        if context and context.id not in self._defined:
            full = len(self._defined) >= _MAX_CONTEXTS
            if full:
                self._defined.clear()
            self._defined.add(context.id)
            self._unsent.append(ap.DefineContext(context, full))
        if type(message) is ap.Assign and message.values:
            message = self._send_values_ahead(message, message.values)
        self._unsent.append(message)
        self._outbox.schedule(self)
        if self._delayed and type(message) is ap.StopAttempt:
            self._limit_transfer(message.attempt)

    def _send_values_ahead(self, assign: ap.Assign, values: dict[int, JobValues]) -> ap.Assign:
        """Each is small, but a job may have many."""
        batch: dict[int, JobValues] = {}
        size = 0
        for job_id, those in values.items():
            if size > _VALUES_PER_FRAME_BYTES:
                self._unsent.append(ap.MoreValues(batch))
                batch, size = {}, 0
            batch[job_id] = those
            size += sum(len(each) + 100 for each in those)
        return structs.replace(assign, values=batch)

    def _limit_transfer(self, attempt_id: int) -> None:
        attempt = self._cluster.attempts.get(attempt_id)
        reports = attempt and attempt.killed and self._delayed.get(attempt.lane.id)
        if reports and type(first := reports[0]) is ap.Finished and first.attempt == attempt_id:
            Timer(self._loop).set(_AFTER_KILL_S, partial(self._fetcher.cut_short, first.outcome))

    def flush(self) -> None:
        if self._acknowledged:
            self._unsent.append(ap.Acknowledge(self._acknowledged))
        unsent, self._unsent, self._acknowledged, self._searched = self._unsent, [], [], 0
        if unsent and not self.closed:
            self._peer.send(unsent)

    def flush_stops(self) -> None:
        """Sends stops ahead of the commit. They go again after it, in their place."""
        new, self._searched = self._unsent[self._searched :], len(self._unsent)
        if stops := [each for each in new if isinstance(each, ap.StopAttempt | ap.Leave)]:
            self._peer.send(stops)

    def receive(self, messages: list[ap.FromAgent]) -> None:
        for message in messages:
            if self.closed:
                return
            if not self.name:
                self._join(message)
            elif isinstance(message, _REPORTS):
                self._on_report(message)
            else:
                self._on_other(message)

    def _join(self, join: ap.FromAgent) -> None:
        if not isinstance(join, ap.Join):
            self.drop()
        elif refusal := nodes.refusal(self._cluster, join):
            self._peer.send([refusal])
            self.drop()
        elif nodes.is_overtaken(self._cluster, join, self._opened_at):
            self.drop()
        else:
            if earlier := self._outbox.agents.get(join.info.name):
                earlier.drop()
            self.name = join.info.name
            self._outbox.agents[self.name] = self
            self.send(ap.Welcome(self._lease_s))
            self._apply(events.NodeJoined(join, self._lease_s, self._opened_at))
            # Any answer renews the fence, which may be all that holds back a job given up as lost.
            self.flush_stops()
            if closing := self._ctx.lifecycle.closing:
                self.send(ap.Leave(closing))

    def _isolate(self, spans: list[Span]) -> None:
        if self._cluster.call_ranges:
            self._apply(events.Isolate(self.name, spans))

    def _single(self, attempt_id: int) -> Attempt | None:
        """The node's attempt of that id, which is first split off if it is in a range."""
        attempts = self._cluster.nodes[self.name].attempts
        if not (attempt := attempts.get(attempt_id)) or attempt.count > 1:
            self._isolate([(attempt_id, attempt_id)])
        return attempts.get(attempt_id)

    def _first_of(self, report: ap.Report) -> Attempt | None:
        """Of the attempts that it is about, and that the node still has."""
        if not isinstance(report, _ENDS) or report.count == 1:
            return self._single(report.attempt)
        self._isolate([span := (report.attempt, report.attempt + report.count - 1)])
        return next(iter(call_ranges.attempts_within(self._cluster.nodes[self.name], *span)), None)

    def _on_other(self, message: ap.FromAgent) -> None:
        node = self._cluster.nodes[self.name]
        match message:
            case ap.Exited() | ap.NotServing():
                if self._single(message.attempt):
                    self._apply(message)
            case ap.Returned():
                self._isolate(merged((each, each) for each in message.attempts))
                self._apply(ap.Returned([n for n in message.attempts if n in node.attempts]))
                for attempt_id in node.presumed_lost.keys() & message.attempts:
                    self._apply(events.EndedAfterLoss(self.name, attempt_id))
            case ap.Ping():
                self._apply(events.NodeHeard(self.name))
                self._peer.send([message])
            case ap.ReadFile():
                self._peer.send([read_piece(self._store.directory, message)])
            case ap.FileChunk():
                self._fetcher.receive(message)
            case ap.Progress():
                attempt = self._single(message.attempt)
                if attempt and (job := attempt.job) and attempt.id == job.attempt:  # only rank 0's
                    self._outbox.about_job(job.owner, Progressed(job.id, message.value))
            case ap.Relayed():
                if client := self._outbox.clients.get(message.pool):
                    client.send(message)
            case ap.Tunnel():
                self._on_tunnel(message, bool(self._single(message.attempt)))
            case ap.Launch() | ap.LaunchEnded():
                self._pass_on(message, node.attempts.get(message.attempt))
            case ap.Shortage():
                self._apply(events.NodeShort(self.name, printable(message.why[:500])))
            case ap.Resized():
                self._apply(events.NodeResized(self.name, message.cpus))
            case ap.OutputTail() | ap.ScanResult() | ap.WorkerList() | ap.ProcessList():
                if rpc := self._ctx.operations.rpcs.get(message.query_id):
                    rpc.on_answer(self, message)
            case ap.Leaving():
                why = printable(message.why)
                self._apply(events.NodeLeaving(self.name, why, message.is_time_up))
            case ap.Left():
                self.drop()
                self._apply(events.NodeGone(self.name, message.orderly))
            case _:
                self.drop()

    def _pass_on(self, message: ap.Launch | ap.LaunchEnded, sender: Attempt | None) -> None:
        """Only between the first node of a job that starts once, and its others."""
        rank = message.rank if isinstance(message, ap.Launch) else 0
        receiver = sender and gangs.launch_peer(sender, rank)
        if receiver and (agent := self._outbox.agents.get(receiver.lane.node.name)):
            agent.send(structs.replace(message, attempt=receiver.id))

    def _on_tunnel(self, tunnel: ap.Tunnel, is_live: bool) -> None:
        nested = self._tunnels.get(tunnel.id)
        if nested is None and tunnel.data and is_live:
            from sexton.controller.handlers.nested import NestedHandler

            nested = NestedHandler(self._ctx, self._peer, tunnel.id, tunnel.attempt)
            self._tunnels[tunnel.id] = nested
        if nested and tunnel.data:
            nested.receive_bytes(tunnel.data)
        elif nested:
            self._tunnels.pop(tunnel.id).drop()

    def _on_report(self, report: ap.Report) -> None:
        """An attempt's end counts only once its files are in the store."""
        attempt = self._first_of(report)
        if attempt is None:
            self._apply_report(report)
        elif attempt.lane.id in self._delayed:
            self._delayed[attempt.lane.id].append(report)
        elif (
            type(report) is ap.Finished
            and attempt.phase == "running"
            and (self._lease_s or self._store.must_receive(report.outcome))
            and (files := report.outcome.files())
        ):
            self._delayed[attempt.lane.id] = deque([report])
            then = partial(self._on_fetched, attempt.lane.id, report)
            if any(not name.startswith(f"{report.attempt}.") for name, _ in files):
                self.drop()
            elif self._lease_s:
                self._fetcher.fetch(files, then)
                self._limit_transfer(attempt.id)
            else:
                then("")
        else:
            self._apply_report(report)

    def _on_fetched(self, lane: int, report: ap.Finished, error: str) -> None:
        then = partial(self._on_stored, lane, report)
        attempt = self._cluster.attempts.get(report.attempt)
        if not error and attempt and attempt.job and self._store.must_receive(report.outcome):
            job = attempt.job
            whose = os.fsdecode(job.options.cwd or job.context.cwd), job.id, job.context
            self._loop.in_thread(partial(self._store.receive, report.outcome, *whose), then)
        else:
            then(error)

    def _on_stored(self, lane: int, report: ap.Finished, error: str) -> None:
        if self.closed:
            return
        if error:
            why = printable(f"node {self.name} lost its result or output: {error}")
            report = structs.replace(report, outcome=Outcome(reason="lost", error=why))
        if fetched := report.outcome.fetched:
            self._store.discard_after_commit(Outcome(fetched=fetched))
            report = structs.replace(report, outcome=structs.replace(report.outcome, fetched=None))
        _, *later = self._delayed.pop(lane)
        self._apply_report(report)
        for each in later:
            self._on_report(each)

    def _apply_report(self, report: ap.Report) -> None:
        node = self._cluster.nodes[self.name]
        if isinstance(report, _ENDS) and report.count > 1:
            self._apply(events.RangeReported(self.name, report))
        elif report.attempt in node.attempts:
            self._apply(report)
        if (type(report) is ap.Finished and not report.housekeeping) or type(report) is ap.Cleaned:
            ids = range(report.attempt, report.attempt + report.count) if node.presumed_lost else ()
            for attempt_id in sorted(node.presumed_lost.keys() & ids):
                self._apply(events.EndedAfterLoss(self.name, attempt_id))
            self._acknowledged.append(report.attempt)
            self._outbox.schedule(self)

    def drop(self) -> None:
        """Also called when the connection ends by itself."""
        if not self.closed:
            self.closed = True
            self._peer.close()
            self._fetcher.close()
            while self._tunnels:
                self._tunnels.popitem()[1].drop()
            if self.name:
                del self._outbox.agents[self.name]
                self._apply(events.NodeAway(self.name))
