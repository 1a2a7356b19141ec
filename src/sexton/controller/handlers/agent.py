"""The controller's end of an agent's connection."""

import os
from collections import deque
from functools import partial

from msgspec import structs

from sexton.controller.controller import Controller
from sexton.controller.handlers.nested import NestedHandler
from sexton.core import nodes
from sexton.core.events import (
    EndedAfterLoss,
    NodeAway,
    NodeGone,
    NodeHeard,
    NodeJoined,
    NodeLeaving,
    NodeResized,
)
from sexton.model.jobs import Context, Outcome
from sexton.model.units import printable
from sexton.protocol.agent import (
    Acknowledge,
    Cleaned,
    DefineContext,
    Exited,
    FileChunk,
    Finished,
    FromAgent,
    Instruction,
    Join,
    Leave,
    Leaving,
    Left,
    NodeRequest,
    OutputTail,
    Ping,
    ProcessList,
    Progress,
    ReadFile,
    Relayed,
    Report,
    Resized,
    Returned,
    ScanResult,
    StopAttempt,
    ToAgent,
    Tunnel,
    Welcome,
    WorkerList,
)
from sexton.protocol.client import Progressed
from sexton.store.transfer import Fetcher, read_piece
from sexton.wire.connection import Peer
from sexton.wire.loop import Timer

_MAX_CONTEXTS = 64
# How long the files of a killed attempt may take to arrive.
_AFTER_KILL_S = 5.0


class AgentHandler:
    def __init__(
        self, controller: Controller, peer: Peer, lease_s: float | None, opened_at: float = 0.0
    ) -> None:
        """An agent with a lease is remote: its files are not ours."""
        self._controller = controller
        self._peer = peer
        self._lease_s = lease_s
        self._opened_at = opened_at
        self.name = ""
        self.closed = False
        self._tunnels: dict[int, NestedHandler] = {}
        self._outbox: list[ToAgent] = []
        self._hurried = 0
        self._acknowledged: list[int] = []
        self._defined: set[int] = set()
        # For each lane, the reports that wait for the first one's files, so that order is kept.
        self._delayed: dict[int, deque[Report]] = {}
        self._fetcher = Fetcher(controller.loop, controller.blobs.directory)
        self._fetcher.connect(peer)

    def order(self, message: Instruction | NodeRequest, context: Context | None = None) -> None:
        if context and context.id not in self._defined:
            full = len(self._defined) >= _MAX_CONTEXTS
            if full:
                self._defined.clear()
            self._defined.add(context.id)
            self._outbox.append(DefineContext(context, full))
        self._outbox.append(message)
        self._controller.unsent[self] = None
        if self._delayed and type(message) is StopAttempt:
            self._bound_transfer(message.attempt)

    def _bound_transfer(self, attempt_id: int) -> None:
        attempt = self._controller.cluster.attempts.get(attempt_id)
        reports = attempt and attempt.killed and self._delayed.get(attempt.lane.id)
        if reports and type(first := reports[0]) is Finished and first.attempt == attempt_id:
            cut = partial(self._fetcher.cut_short, first.outcome)
            Timer(self._controller.loop).set(_AFTER_KILL_S, cut)

    def flush(self) -> None:
        if self._acknowledged:
            self._outbox.append(Acknowledge(self._acknowledged))
        outbox, self._outbox, self._acknowledged, self._hurried = self._outbox, [], [], 0
        if outbox and not self.closed:
            self._peer.send(outbox)

    def hurry(self) -> None:
        """Sends the orders to stop ahead of the commit. They go again after it, in their place."""
        stops = [m for m in self._outbox[self._hurried :] if isinstance(m, StopAttempt | Leave)]
        self._hurried = len(self._outbox)
        if stops:
            self._peer.send(stops)

    def receive(self, messages: list[FromAgent]) -> None:
        for message in messages:
            if self.closed:
                return
            if not self.name:
                self._join(message)
            elif isinstance(message, _REPORTS):
                self._on_report(message)
            else:
                self._on_other(message)

    def _join(self, join: FromAgent) -> None:
        controller = self._controller
        if not isinstance(join, Join):
            self.drop()
        elif refusal := nodes.refusal(controller.cluster, join):
            self._peer.send([refusal])
            self.drop()
        elif nodes.is_overtaken(controller.cluster, join, self._opened_at):
            self.drop()
        else:
            if earlier := controller.agents.get(join.info.name):
                earlier.drop()
            self.name = join.info.name
            controller.agents[self.name] = self
            self._outbox.append(Welcome(self._lease_s))
            controller.unsent[self] = None
            controller.apply(NodeJoined(join, self._lease_s, self._opened_at))
            controller.plan_tick()
            if controller.closing:
                self.order(Leave(controller.closing))

    def _on_other(self, message: FromAgent) -> None:
        controller = self._controller
        node = controller.cluster.nodes[self.name]
        if isinstance(message, Returned):
            controller.apply(Returned([each for each in message.attempts if each in node.attempts]))
            for attempt in node.presumed_lost.keys() & message.attempts:
                controller.apply(EndedAfterLoss(self.name, attempt))
        elif isinstance(message, Exited):
            if message.attempt in node.attempts:
                controller.apply(message)
        elif isinstance(message, Ping):
            controller.apply(NodeHeard(self.name))
            self._peer.send([message])
        elif isinstance(message, ReadFile):
            self._peer.send([read_piece(controller.blobs.directory, message)])
        elif isinstance(message, FileChunk):
            self._fetcher.receive(message)
        elif isinstance(message, Progress):
            self._on_progress(message)
        elif isinstance(message, Relayed):
            if client := controller.clients.get(message.pool):
                client.tell(message)
                controller.loop.soon(controller.settle)
        elif isinstance(message, Tunnel):
            self._on_tunnel(message, message.attempt in node.attempts)
        elif isinstance(message, Resized):
            controller.apply(NodeResized(self.name, message.cpus))
        elif isinstance(message, OutputTail | ScanResult | WorkerList | ProcessList):
            if rpc := controller.rpcs.get(message.query_id):
                rpc.hear(self, message)
        elif isinstance(message, Leaving):
            controller.apply(NodeLeaving(self.name, printable(message.why), message.is_time_up))
        elif isinstance(message, Left):
            self.drop()
            controller.apply(NodeGone(self.name, message.orderly))
        else:
            self.drop()

    def _on_progress(self, message: Progress) -> None:
        """Of a job on several nodes, only rank 0's counts."""
        controller = self._controller
        attempt = controller.cluster.nodes[self.name].attempts.get(message.attempt)
        if attempt and attempt.job and attempt.id == attempt.job.attempt:
            controller.progress[attempt.job_id] = Progressed(attempt.job_id, message.value)
            controller.tell(attempt.job.owner, controller.progress[attempt.job_id])
            controller.loop.soon(controller.settle)

    def _on_tunnel(self, tunnel: Tunnel, is_live: bool) -> None:
        nested = self._tunnels.get(tunnel.id)
        if nested is None and tunnel.data and is_live:
            nested = NestedHandler(self._controller, self._peer, tunnel.id, tunnel.attempt)
            self._tunnels[tunnel.id] = nested
        if nested and tunnel.data:
            nested.take(tunnel.data)
        elif nested:
            self._tunnels.pop(tunnel.id).drop()

    def _on_report(self, report: Report) -> None:
        attempt = self._controller.cluster.nodes[self.name].attempts.get(report.attempt)
        if attempt is None:
            self._take(report)
        elif attempt.lane.id in self._delayed:
            self._delayed[attempt.lane.id].append(report)
        elif (
            type(report) is Finished
            and attempt.phase == "running"
            and (self._lease_s or self._controller.history.durable or report.outcome.fetched)
            and (files := report.outcome.files())
        ):
            self._delayed[attempt.lane.id] = deque([report])
            then = partial(self._on_fetched, attempt.lane.id, report)
            if any(not name.startswith(f"{attempt.id}.") for name, _ in files):
                self.drop()
            elif self._lease_s:
                self._fetcher.fetch(files, then)
                self._bound_transfer(attempt.id)
            else:
                then("")
        else:
            self._take(report)

    def _on_fetched(self, lane: int, report: Finished, error: str) -> None:
        controller = self._controller
        then = partial(self._on_secured, lane, report)
        attempt = controller.cluster.attempts.get(report.attempt)
        if error or not (attempt and attempt.job):
            then(error)
        elif controller.history.durable or report.outcome.fetched:
            cwd = os.fsdecode(attempt.job.options.cwd or attempt.job.context.cwd)
            controller.loop.in_thread(partial(controller.blobs.receive, report.outcome, cwd), then)
        else:
            then("")

    def _on_secured(self, lane: int, report: Finished, error: str) -> None:
        if self.closed:
            return
        if error:
            why = printable(f"node {self.name} lost its result or output: {error}")
            report = structs.replace(report, outcome=Outcome(reason="lost", error=why))
        if fetched := report.outcome.fetched:
            self._controller.discard(Outcome(fetched=fetched))
            report = structs.replace(report, outcome=structs.replace(report.outcome, fetched=None))
        _, *later = self._delayed.pop(lane)
        self._take(report)
        for each in later:
            self._on_report(each)

    def _take(self, report: Report) -> None:
        controller = self._controller
        node = controller.cluster.nodes[self.name]
        if report.attempt in node.attempts:
            controller.apply(report)
        if (type(report) is Finished and not report.housekeeping) or type(report) is Cleaned:
            if report.attempt in node.presumed_lost:
                controller.apply(EndedAfterLoss(self.name, report.attempt))
            self._acknowledged.append(report.attempt)
            controller.unsent[self] = None
            controller.loop.soon(controller.settle)

    def drop(self) -> None:
        """Also called when the connection ends by itself."""
        if not self.closed:
            self.closed = True
            self._peer.close()
            self._fetcher.close()
            while self._tunnels:
                self._tunnels.popitem()[1].drop()
            if self.name:
                del self._controller.agents[self.name]
                self._controller.apply(NodeAway(self.name))


_REPORTS = Report.__args__
