"""The controller's end of a client's connection.

Its messages are taken in order. One that needs the journal waits while that cannot be written, and
all but the orders to stop wait behind it.
"""

import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from sexton.controller import views
from sexton.controller.controller import Controller, Operation
from sexton.controller.requests import jobs as questions
from sexton.controller.requests import submit
from sexton.core import lanes, pilots
from sexton.core.events import PilotStopRequested
from sexton.journal.memory import JournalError
from sexton.model.jobs import Context
from sexton.model.records import EventRecord
from sexton.protocol.agent import RetireWorkers, WarmWorkers
from sexton.protocol.client import (
    Accepted,
    Changed,
    EventBatch,
    FromClient,
    Hello,
    HelloAccepted,
    PilotsChanged,
    Prepare,
    Quit,
    Refused,
    Request,
    Response,
    RestartWorkers,
    Stop,
    StopPilot,
    Submit,
    Subscribe,
    ToClient,
    UseContext,
    Watch,
)
from sexton.wire.connection import Peer
from sexton.wire.loop import Timer

# A client with more live jobs than this hears of them at most once in each pause.
_SATURATED = 32
_PAUSE_S = 0.005
_EVENTS = 1000  # in one message
# A client of a journal that is this far behind in its reading is cut off. It will ask again.
_MAX_BACKLOG = 256 << 20


class ClientHandler:
    def __init__(self, controller: Controller, peer: Peer) -> None:
        self._controller = controller
        self._peer = peer
        self.owner = -1
        self.closed = False
        self.watched: dict[int, bool] = {}  # others' jobs, and whether it submitted their keys
        self._serial = 0
        self._known: dict[int, int] = {}  # the ids of submits that it will send again
        self._context: Context | None = None
        self._inbox: deque[FromClient] = deque()
        self._outbox: list[ToClient] = []
        self._operations: set[Operation] = set()
        self._pause = Timer(controller.loop)

    def tell(self, message: ToClient) -> None:
        """It leaves after the next commit."""
        self._outbox.append(message)
        self._controller.unsent[self] = None

    def flush(self) -> None:
        """Waking a client costs as much as a short job, so a saturated one is woken less often."""
        cluster = self._controller.cluster
        owner = cluster.owners.get(self.owner)
        saturated = owner and owner.live - len(cluster.attempts) > _SATURATED
        if self.closed or not self._outbox or (saturated and self._pause.is_set):
            return
        if self._known:  # a new id, heard before these older ones, would spoil its next `since`
            return
        outbox, self._outbox = self._outbox, []
        self._peer.send(outbox)
        if saturated:
            self._pause.set(_PAUSE_S, self._end_pause)
        if self._controller.history.durable and self._peer.backlog > _MAX_BACKLOG:
            self.drop()

    def _end_pause(self) -> None:
        if self._outbox:
            self._controller.unsent[self] = None
            self._controller.loop.soon(self._controller.settle)

    def tell_events(self, entries: list[EventRecord]) -> None:
        """They have just been committed."""
        first, now = self._controller.history.last_event - len(entries) + 1, time.time()
        for at in range(0, len(entries), _EVENTS):
            numbered = enumerate(entries[at : at + _EVENTS], first + at)
            self.tell(EventBatch([views.event(seq, now, entry) for seq, entry in numbered]))

    def _subscribe(self, after: int) -> None:
        while after and (missed := self._controller.history.events(None, after)):
            self.tell(EventBatch([views.event(*each) for each in missed]))
            after = missed[-1][0]
        self._controller.subscribers.add(self)

    def _prepare(self, context: Context) -> None:
        controller = self._controller
        with suppress(OSError):
            controller.blobs.adopt(context.files())
            for agent in controller.agents.values():
                if controller.cluster.nodes[agent.name].local and not controller.closing:
                    agent.order(WarmWorkers(context))

    def say_last(self, message: ToClient) -> None:
        self._peer.send([*(() if self._controller.stall else self._outbox), message])
        self._outbox.clear()

    def finish(self) -> None:
        self._peer.finish()

    def receive(self, messages: Sequence[FromClient]) -> None:
        for message in messages:
            if self.closed:
                return
            if self.owner < 0:
                self._greet(message)
            elif type(message) is Stop and message.jobs is not None:
                self._handle(message)  # ids that it knows are of jobs that were taken
            elif type(message) is Quit:
                self.resume()
                self._handle(message)
            else:
                self._inbox.append(message)
        self.resume()

    def _greet(self, hello: FromClient) -> None:
        controller = self._controller
        if not isinstance(hello, Hello):
            self.drop()
            return
        if earlier := controller.clients.get(hello.owner):
            earlier.drop()
        self.owner, self._serial = hello.owner, hello.serial
        controller.clients[self.owner] = self
        self._peer.send([HelloAccepted(controller.history.last_job)])
        self._inbox.append(hello)
        if controller.cluster.pilots:
            self.tell(PilotsChanged(list(map(pilots.view, controller.cluster.pilots.values()))))

    def resume(self) -> None:
        inbox, controller = self._inbox, self._controller
        while inbox and not self.closed:
            message = inbox[0]
            if not controller.ready and not isinstance(message, Hello):
                return
            needs_journal = isinstance(message, Watch | Subscribe) or (
                isinstance(message, Hello) and message.since is not None
            )
            if needs_journal and not controller.commit():
                return
            if type(message) is Submit:
                batch: list[Submit] = []
                while inbox and type(inbox[0]) is Submit:
                    batch.append(inbox.popleft())  # type: ignore[arg-type]
                self._submit(batch)
            else:
                self._handle(inbox.popleft())

    def _handle(self, message: FromClient) -> None:
        controller = self._controller
        try:
            if isinstance(message, UseContext):
                self._context = message.context
            elif isinstance(message, Stop):
                ids = self._own() if message.jobs is None else message.jobs
                if message.jobs is None and message.stop_mode == "withdraw":
                    ids = self._without_a_slot(ids)
                controller.add_operation(controller.stop(message.stop_mode, ids))
            elif isinstance(message, Prepare):
                self._prepare(message.context)
            elif isinstance(message, RestartWorkers):
                for agent in controller.agents.values():
                    agent.order(RetireWorkers(self.owner, busy_too=True))
            elif isinstance(message, Subscribe):
                self._subscribe(message.after)
            elif isinstance(message, StopPilot):
                controller.apply(PilotStopRequested(message.stop_mode, [message.pilot]))
            elif isinstance(message, Watch):
                self._watch(message.jobs, message.own)
            elif isinstance(message, Request):
                self._ask(message)
            elif isinstance(message, Quit) and self.owner == controller.owner:
                controller.close_within(0 if message.force else None)
                controller.ready = True
            elif isinstance(message, Hello) and message.since is not None:
                self._known = controller.history.submitted(self.owner, self._serial, message.since)
        except JournalError as error:
            self.tell(Response(0, None, str(error)))
        controller.loop.soon(controller.settle)

    def _own(self) -> list[int]:
        ids = [job.id for job in self._controller.cluster.jobs.values() if job.owner == self.owner]
        return sorted(ids + [job_id for job_id, own in self.watched.items() if own])

    def _without_a_slot(self, ids: list[int]) -> list[int]:
        """For `cancel_futures`. A job that finds a free slot counts as begun, however new it is."""
        cluster = self._controller.cluster
        self._controller.place()
        placed = {each.job_id for each in cluster.attempts.values() if lanes.has_slot(each)}
        return [each for each in ids if each not in placed]

    def _submit(self, batch: list[Submit]) -> None:
        if self._context is None:
            self.drop()
            return
        # Those that were accepted on an earlier connection are not taken again.
        while batch:
            count = 1 if self._known else len(batch)
            if self._serial in self._known:
                job_id = self._known.pop(self._serial)
                self.tell(Accepted([job_id]))
                self._inbox.append(Watch([job_id], own=True))
            else:
                what = (self.owner, self._serial, self._context, batch[:count])
                count = submit.take(self._controller, *what, partial(self._on_verdict, batch))
            self._serial += count
            batch = batch[count:]
        self._controller.loop.soon(self._controller.settle)

    def _on_verdict(self, batch: list[Submit], verdict: Accepted | Refused) -> None:
        found = list(verdict.found) if isinstance(verdict, Accepted) else []
        for taken in submit.unlike(self._controller, batch, found):
            self.tell(taken)
        self.tell(verdict)
        if found:
            self._watch(found, own=True)

    def _watch(self, ids: list[int], own: bool) -> None:
        controller = self._controller
        jobs = controller.cluster.jobs
        finals = controller.history.finals([each for each in ids if each not in jobs])
        for job_id in ids:
            job = jobs.get(job_id)
            if job is None:
                self.tell(finals.get(job_id) or submit.forgotten(job_id))
                continue
            if job.owner != self.owner:
                self.watched[job_id] = own or self.watched.get(job_id, False)
                controller.watchers.setdefault(job_id, set()).add(self)
            ranks = controller.cluster.ranks(job)
            pids = tuple(pid for each in ranks for pid in each.lane.node.stuck.get(each.id, ()))
            self.tell(Changed(job_id, job.state, pids))
            if job_id in controller.progress:
                self.tell(controller.progress[job_id])

    def _ask(self, ask: Request) -> None:
        controller = self._controller
        if not controller.commit():
            self._peer.send([questions.answer_while_stalled(controller, ask)])
            return

        def answer() -> Operation:
            self.tell((yield from questions.answer(controller, ask)))
            self._operations.discard(operation)

        operation = answer()
        if questions.only_looks(ask.query):
            self._operations.add(operation)
        controller.add_operation(operation)

    def drop(self) -> None:
        """Also called when the connection ends by itself."""
        if self.closed:
            return
        self.closed = True
        controller = self._controller
        self._peer.close()
        controller.clients.pop(self.owner, None)
        controller.subscribers.discard(self)
        if self._context and self._context.pool == self.owner and controller.owner is None:
            for agent in controller.agents.values():
                agent.order(RetireWorkers(self.owner))
            controller.loop.soon(controller.settle)
        for operation in self._operations:
            controller.drop_operation(operation)
        for job_id in self.watched:
            controller.watchers[job_id].discard(self)
            if not controller.watchers[job_id]:
                del controller.watchers[job_id]
        self.watched.clear()
