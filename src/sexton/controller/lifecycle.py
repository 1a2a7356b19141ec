"""When a controller serves its clients, and how it shuts down."""

from abc import ABC, abstractmethod
from typing import Literal

from sexton.controller.controller import Controller
from sexton.controller.operations import Operation
from sexton.controller.stalls import ActorWatch, StallWatch
from sexton.core import call_ranges, events, explain, nodes
from sexton.model.groups import Span
from sexton.model.nodes import NodeSetup
from sexton.protocol.agent import Leave, StopMode
from sexton.protocol.client import ShuttingDown
from sexton.wire.loop import Timer

_STOPPED_PER_STEP = 2000


def stop_jobs(
    controller: Controller, stop_mode: StopMode, ids: list[int], calls: list[Span]
) -> Operation:
    """Of many, the queued ones stop before those that run, so that none of them can start."""
    jobs = controller.cluster.jobs
    if len(ids) <= _STOPPED_PER_STEP:
        controller.apply(events.StopRequested(stop_mode, ids, calls=calls))
        return
    controller.apply(events.StopRequested(stop_mode, [], calls=calls))
    if stop_mode == "kill" or not controller.is_placing:
        running = [each for each in ids if each in jobs and jobs[each].attempt is not None]
        controller.apply(events.StopRequested(stop_mode, running))
    for end in range(len(ids), 0, -_STOPPED_PER_STEP):
        some = ids[max(0, end - _STOPPED_PER_STEP) : end]
        controller.apply(events.StopRequested(stop_mode, some))
        yield True


class _Ticker:
    """Sends the core a `Tick` whenever one is due."""

    def __init__(self, controller: Controller) -> None:
        self._controller, self._cluster = controller, controller.cluster
        self._timer = Timer(controller.loop)
        self._due = 0.0
        self._seen = -1, -1

    def review(self) -> None:
        now = self._cluster.epoch, self._cluster.node_changes
        if now != self._seen or self._cluster.held_gangs or self._cluster.yields_at:
            self._seen = now
            self._plan()

    def _plan(self) -> None:
        self._cluster.now = now = self._controller.loop.time()
        if self._timer.is_set and not self._cluster.held_gangs and self._due < now + 0.1:
            return
        delay_s = nodes.tick_s(self._cluster)
        if delay_s is not None and not (self._timer.is_set and self._due < now + delay_s):
            self._due = now + delay_s
            self._timer.set(delay_s, self._tick)

    def _tick(self) -> None:
        self._controller.apply(events.Tick())
        self._plan()


class Lifecycle(ABC):
    def __init__(self, controller: Controller, owner: int | None) -> None:
        """`owner` is the client of a private pool. A service has none."""
        self.controller, self.cluster = controller, controller.cluster
        self.owner = owner
        self.is_ready = True  # until then, clients wait
        self.closing: Literal["cancel", "kill"] | None = None
        self.waits_for_engines = True  # to confirm the end of each pilot
        controller.flush_listeners.append(_Ticker(controller).review)
        controller.flush_listeners.append(ActorWatch(controller, owner).review)
        if owner is not None:
            controller.flush_listeners.append(StallWatch(controller, owner).review)

    @abstractmethod
    def close_within(self, timeout_s: float | None) -> None:
        """Cancels what runs, and kills it at the timeout."""

    def ensure_agent(self, setup: NodeSetup | None) -> Operation:
        """Starts the local agent if it is missing, and waits for it."""
        yield from ()

    def on_resized(self, cpus: int) -> None:  # noqa: B027 (only a service has settings to keep)
        """The local agent has a new size."""

    def close(self, stop_mode: Literal["cancel", "kill"]) -> None:
        """Tells every agent to leave. A private pool's queue ends too; a service's is kept."""
        if self.closing in (stop_mode, "kill"):
            return
        controller = self.controller
        self.closing, controller.is_placing = stop_mode, False
        if self.owner is not None:
            everything = call_ranges.ids_and_spans(self.cluster.jobs.values())
            controller.operations.start(stop_jobs(controller, stop_mode, *everything))
        controller.apply(events.PilotStopRequested(stop_mode, list(self.cluster.live_pilots)))
        controller.outbox.to_agents(Leave(stop_mode))

    @property
    def has_closed(self) -> bool:
        """No agent is left, and no job that was to be cancelled."""
        controller, cluster = self.controller, self.cluster
        if not self.closing or controller.outbox.agents:
            return False
        if cluster.live_pilots and self.waits_for_engines:
            return False
        queued = cluster.counts["queued"] + cluster.counts["waiting"]
        is_cancelling = queued and controller.operations.running and not controller.commit_error
        return self.owner is None or not is_cancelling

    def stop(self) -> None:
        """Tells the clients what may still be running, and ends the loop."""
        cluster = self.cluster
        unfinished = [
            f"node {node.name} still holds job {next(iter(node.attempts.values())).job_id}"
            f"{' and more' * (len(node.attempts) > 1)} ({explain.node_state(cluster, node)[1]})"
            for node in [node for node in cluster.nodes.values() if node.attempts][:5]
        ]
        if live := ", ".join(map(str, cluster.live_pilots)):
            unfinished.append(f"the engine has not confirmed the end of pilot {live}")
        for client in self.controller.outbox.clients.values():
            client.send_last(ShuttingDown("; ".join(unfinished)))
        self.controller.loop.stop()
