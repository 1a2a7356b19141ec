"""Feeds the core with what clients and agents say, and carries out its effects.

All the events of one turn of the loop are applied first. Then free resources are placed, the whole
batch is committed, and only then do the effects leave, in one write for each connection. While the
journal cannot be written nothing leaves but orders to stop, which are safe to forget.
"""

from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

from sexton import core
from sexton.controller.unrunnable import UnrunnableJobs
from sexton.core import explain, nodes, pilots, records, stalls
from sexton.core.events import (
    DiscardEffect,
    Event,
    PilotStopRequested,
    Place,
    StopRequested,
    Tick,
    ToAgentEffect,
    ToClientEffect,
)
from sexton.journal.memory import History, JournalError
from sexton.model.jobs import Final, Outcome
from sexton.model.nodes import NodeSetup
from sexton.protocol.agent import Leave, StopMode
from sexton.protocol.client import Changed, PilotsChanged, Progressed, ShuttingDown, Unrunnable
from sexton.store.value_store import ValueStore
from sexton.wire.loop import Callback, Loop, Timer

if TYPE_CHECKING:
    from sexton.controller.handlers.agent import AgentHandler
    from sexton.controller.handlers.client import ClientHandler
    from sexton.controller.operations import AgentRpc
    from sexton.controller.pilots.manager import PilotManager

# Long work is done a step at a time, so that heartbeats and kills go on. A step sees all committed.
# It yields True to go on in the next turn, or False to sleep until something has happened.
Operation = Generator[bool, None, Any]

_RETRY_S = 0.5
_STEP = 2000


class Controller:
    def __init__(
        self, loop: Loop, cluster: core.ClusterState, history: History, blobs: ValueStore
    ) -> None:
        self.loop = loop
        self.cluster = cluster
        self.history = history
        self.blobs = blobs
        self.owner: int | None = None  # of the private pool that this is
        self.ready = True  # until then, clients wait
        self.closing: Literal["cancel", "kill"] | None = None
        self.out_of_time = False  # it no longer waits for engines to confirm
        self.stall = ""  # why the last commit failed
        self.clients: dict[int, ClientHandler] = {}
        self.agents: dict[str, AgentHandler] = {}
        self.watchers: dict[int, set[ClientHandler]] = {}  # apart from each job's owner
        self.unsent: dict[ClientHandler | AgentHandler, None] = {}
        self.rpcs = WeakValueDictionary[int, "AgentRpc[Any]"]()  # each goes with its chore
        self.observers: list[Callback] = []  # called after each batch
        self.last_audit: dict[str, Any] | None = None
        self.close_within: Callable[[float | None], None] = lambda timeout_s: None
        self.complete: Callable[[NodeSetup | None], Operation] | None = (
            None  # starts the local agent
        )
        self.pilot_manager: PilotManager | None = None
        self.make_fleet: Callable[[], PilotManager] | None = None
        self.subscribers: set[ClientHandler] = set()
        self.progress: dict[int, Progressed] = {}  # the last of each live job; it is not journalled
        self.on_resize: Callable[[int], None] = lambda cpus: None
        self.log: Callable[[str], None] = lambda text: None
        self._discards: list[Outcome] = []
        self._operations: dict[Operation, None] = {}
        self._stalled = ""
        self._chore_timer = Timer(loop)
        self._tick_timer = Timer(loop)
        self._retry_timer = Timer(loop)
        self._tick_due = 0.0
        self._epoch = -1
        self._unrunnable = UnrunnableJobs(loop, cluster, self._report_unrunnable)

    @property
    def journal_error(self) -> str:
        """Why no job is taken or started for now."""
        return self.stall or "the disk of the state directory is full" * self.history.short_of_room

    def apply(self, event: Event) -> None:
        # Effects are addressed now. A connection made later learns of them by reconciling.
        for effect in core.apply(self.cluster, event, self.loop.time()):
            if type(effect) is ToClientEffect:
                self.tell(effect.owner, effect.message)
            elif type(effect) is ToAgentEffect:
                if agent := self.agents.get(effect.node):
                    agent.order(effect.message, effect.context)
            elif type(effect) is DiscardEffect:
                self._discards.append(effect.outcome)
            elif agent := self.agents.get(effect.node):  # type: ignore[union-attr]
                agent.drop()
        self.loop.soon(self.settle)

    def discard(self, outcome: Outcome) -> None:
        """Its files go after the next commit."""
        self._discards.append(outcome)

    def tell(self, owner_id: int, message: Changed | Final | Progressed) -> None:
        if self.progress and type(message) is Final:
            self.progress.pop(message.job, None)
        owner = self.clients.get(owner_id)
        if owner:
            owner.tell(message)
        elif type(message) is Final and not self.history.durable:
            self._discards.append(message.outcome)
        if message.job in self.watchers:
            for client in self.watchers[message.job] - {owner}:
                client.tell(message)
            if type(message) is Final:
                for client in self.watchers.pop(message.job):
                    client.watched.pop(message.job, None)

    def need_fleet(self) -> "PilotManager":
        """It is made when the first pilot is, as it needs keys and much that is slow to import."""
        assert self.make_fleet
        self.pilot_manager = self.pilot_manager or self.make_fleet()
        return self.pilot_manager

    def commit(self) -> bool:
        """Returns whether the history now has all that the world has."""
        if records.is_saved(self.cluster):
            return True
        if self.stall:
            return False
        self.blobs.before_commit()
        try:
            self.history.commit()
        except JournalError as error:
            self.stall = str(error)
            self.loop.soon(self.settle)
            return False
        for entry in self.cluster.unsaved.entries if self.cluster.unsaved.nodes else ():
            if entry.type in ("drain", "lost", "bug") and entry.detail:
                self.log(f"node {entry.node}: {entry.type}: {', '.join(entry.detail.values())}")
        if changed := list(self.cluster.unsaved.pilots.values()):
            self.need_fleet().on_committed(changed)
            for client in self.clients.values():
                client.tell(PilotsChanged(list(map(pilots.view, changed))))
        for client in self.subscribers:
            client.tell_events(self.cluster.unsaved.entries)
        records.mark_saved(self.cluster)
        return True

    def place(self) -> None:
        if self.cluster.bucket_heap and not (self.closing or self.journal_error):
            self.apply(Place())

    def settle(self) -> None:
        self.place()
        self.loop.unsoon(self.settle)
        if self.commit():
            if self.owner is not None:
                self._unrunnable.watch()
                if self.cluster.unschedulable or self._stalled:
                    self._report_stall()
            while self.unsent:
                self.unsent.popitem()[0].flush()
            while self._discards:
                self.blobs.discard(self._discards.pop())
        else:
            for agent in self.agents.values():
                agent.hurry()
        if self.journal_error and not self._retry_timer.is_set:
            self._retry_timer.set(_RETRY_S, self._retry)
        if self._operations:
            self._chore_timer.set(0, self._step_all)
        if self.cluster.epoch != self._epoch or self.cluster.held_gangs:
            self._epoch = self.cluster.epoch
            self.plan_tick()
        for observer in self.observers:
            observer()

    def _retry(self) -> None:
        self.stall = ""
        self.history.renew_reserve()
        self.settle()
        for client in list(self.clients.values()):
            client.resume()

    def plan_tick(self) -> None:
        self.cluster.now = now = self.loop.time()
        if self._tick_timer.is_set and not self.cluster.held_gangs and self._tick_due < now + 0.1:
            return
        delay_s = nodes.tick_s(self.cluster)
        if delay_s is not None and not (self._tick_timer.is_set and self._tick_due < now + delay_s):
            self._tick_due = now + delay_s
            self._tick_timer.set(delay_s, self._tick)

    def _tick(self) -> None:
        self.apply(Tick())
        self.plan_tick()

    def _report_stall(self) -> None:
        stalled = stalls.find(self.cluster)
        if stalled.why != self._stalled and (client := self.clients.get(self.owner or 0)):
            self._stalled = stalled.why
            client.tell(stalled)

    def _report_unrunnable(self, message: Unrunnable) -> None:
        if not self.closing and (client := self.clients.get(self.owner or 0)):
            client.tell(message)
            self.loop.soon(self.settle)

    def add_operation(self, operation: Operation) -> None:
        self._operations[operation] = None
        self._step(operation)

    def drop_operation(self, operation: Operation) -> None:
        self._operations.pop(operation, None)

    def wake(self, delay_s: float = 0) -> None:
        """Something that a chore waits for has happened, or will have."""
        Timer(self.loop).set(delay_s, self._step_all)

    def until(self, condition: Callable[[], bool], timeout_s: float) -> Operation:
        deadline = self.loop.time() + timeout_s
        self.wake(timeout_s)
        while not condition() and self.loop.time() < deadline:
            yield False

    def _step_all(self) -> None:
        for operation in list(self._operations):
            if operation in self._operations and self.commit():
                self._step(operation)

    def _step(self, operation: Operation) -> None:
        try:
            if next(operation):
                self._chore_timer.set(0, self._step_all)
        except StopIteration:
            self._operations.pop(operation, None)
            self.loop.soon(self.settle)

    def stop(self, stop_mode: StopMode, ids: list[int]) -> Operation:
        """Those that run come first, and all that are queued before another can start."""
        jobs = self.cluster.jobs
        running = [each for each in ids if each in jobs and jobs[each].attempt is not None]
        if len(ids) <= _STEP:
            self.apply(StopRequested(stop_mode, ids))
            return
        if stop_mode == "kill" or self.closing:
            self.apply(StopRequested(stop_mode, running))
        for end in range(len(ids), 0, -_STEP):
            self.apply(StopRequested(stop_mode, ids[max(0, end - _STEP) : end]))
            yield True

    def close(self, stop_mode: Literal["cancel", "kill"]) -> None:
        """Tells every agent to leave. A private pool's queue ends too; a service's is kept."""
        if self.closing in (stop_mode, "kill"):
            return
        self.closing = stop_mode
        if self.owner is not None:
            self.add_operation(self.stop(stop_mode, list(self.cluster.jobs)))
        self.apply(PilotStopRequested(stop_mode, list(self.cluster.live_pilots)))
        for agent in self.agents.values():
            agent.order(Leave(stop_mode))
        self.loop.soon(self.settle)

    def dismiss_clients(self) -> None:
        busy = [node for node in self.cluster.nodes.values() if node.attempts]
        unfinished = "; ".join(
            f"node {node.name} still holds job {next(iter(node.attempts.values())).job_id}"
            f"{' and more' * (len(node.attempts) > 1)} "
            f"({explain.node_state(self.cluster, node)[1]})"
            for node in busy[:5]
        )
        if live := ", ".join(map(str, self.cluster.live_pilots)):
            unfinished += (
                f"{'; ' * bool(unfinished)}the engine has not confirmed the end of pilot {live}"
            )
        for client in self.clients.values():
            client.say_last(ShuttingDown(unfinished))

    @property
    def has_closed(self) -> bool:
        """No agent is left, and no job that was to be cancelled."""
        if not self.closing or self.agents or (self.cluster.live_pilots and not self.out_of_time):
            return False
        queued = self.cluster.counts["queued"] + self.cluster.counts["waiting"]
        return self.owner is None or bool(self.stall) or not (queued and self._operations)
