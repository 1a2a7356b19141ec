"""The controller's end of a client's connection.

Its messages are taken in order. One that needs the journal waits while that cannot be written, and
all but the requests to stop wait behind it.
"""

import math
from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from sexton.controller import views
from sexton.controller.lifecycle import stop_jobs
from sexton.controller.operations import Operation
from sexton.controller.requests import submit
from sexton.controller.requests.context import RequestContext
from sexton.core import call_ranges, jobs, lanes, pilots, unmade
from sexton.core.events import PilotStopRequested, Supplied
from sexton.journal.interface import JournalError
from sexton.model.groups import Span
from sexton.model.jobs import Context, Final
from sexton.model.tasks import count_of
from sexton.protocol import client as cp
from sexton.protocol.agent import RetireWorkers, WarmWorkers
from sexton.wire.connection import Peer
from sexton.wire.loop import Timer

# A client with more queued jobs than this hears of them at most once in each pause,
# unless it seems to be waiting for an answer.
_SATURATED = 32
_PAUSE_S = 0.005
# After a job this brief, the id of a client's only job waits a moment for that job's end.
_BRIEF_S = 0.0005
_ID_DELAY_S = 0.001


class ClientHandler:
    def __init__(self, ctx: RequestContext, peer: Peer, max_backlog: float = math.inf) -> None:
        """A client that is more than `max_backlog` bytes behind in its reading is cut off."""
        self._ctx, self._controller, self._cluster = ctx, ctx.controller, ctx.cluster
        self._outbox = ctx.controller.outbox
        self._peer = peer
        self._max_backlog = max_backlog
        self.owner = -1
        self.closed = False
        self.watched: dict[int, bool] = {}
        self._serial = 0
        self._ids = array("q")  # of the submits just before that one, which later ones may name
        self._known: dict[int, int] = {}  # the ids of submits that it will send again
        self._context: Context | None = None
        self._inbox: deque[cp.FromClient] = deque()
        self._unsent: list[cp.ToClient] = []
        self._operations: set[Operation] = set()  # those that end with the connection
        self._pause, self._id_timer = Timer(ctx.controller.loop), Timer(ctx.controller.loop)
        self._was_brief = False  # its last job

    def send(self, message: cp.ToClient) -> None:
        """It leaves after the next commit."""
        self._unsent.append(message)
        self._outbox.schedule(self)

    def flush(self) -> None:
        """Waking a client costs as much as a short job, so a saturated one is woken less often."""
        owner = self._cluster.owners.get(self.owner)
        saturated = owner and owner.live - len(self._cluster.attempts) > _SATURATED
        if self.closed or not self._unsent or (saturated and self._pause.is_set):
            return
        if self._known:  # a new id, heard before these older ones, would spoil its next `since`
            return
        last, is_alone = self._unsent[-1], owner and owner.live == len(self._unsent) == 1
        if self._was_brief and is_alone and type(last) is cp.Accepted:
            if not self._id_timer.is_set:
                self._id_timer.set(_ID_DELAY_S, self._end_pause)
            return
        self._id_timer.clear()
        self._was_brief = type(last) is Final and last.outcome.wall_s < _BRIEF_S
        unsent, self._unsent = self._unsent, []
        self._peer.send(unsent)
        if saturated:
            self._pause.set(_PAUSE_S, self._end_pause)
        if self._peer.backlog > self._max_backlog:
            self.drop()

    def _end_pause(self) -> None:
        self._was_brief = False
        if self._unsent:
            self._outbox.schedule(self)

    def send_last(self, message: cp.ToClient) -> None:
        self._peer.send([*(() if self._controller.commit_error else self._unsent), message])
        self._unsent.clear()

    def finish(self) -> None:
        self._peer.finish()

    def receive(self, messages: Sequence[cp.FromClient]) -> None:
        for message in messages:
            if self.closed:
                return
            if self.owner < 0:
                self._greet(message)
            elif type(message) is cp.Stop and message.jobs is not None:
                self._handle(message)  # ids that it knows are of jobs that were taken
            elif type(message) is cp.Quit:
                self.resume()
                self._handle(message)
            else:
                self._inbox.append(message)
        self.resume()

    def _greet(self, hello: cp.FromClient) -> None:
        if not isinstance(hello, cp.Hello):
            self.drop()
            return
        if earlier := self._outbox.clients.get(hello.owner):
            earlier.drop()
        self.owner, self._serial = hello.owner, hello.serial
        self._outbox.clients[self.owner] = self
        self._peer.send([cp.HelloAccepted(self._ctx.journal.last_job)])
        self._inbox.append(hello)
        if self._cluster.pilots:
            self.send(cp.PilotsChanged(list(map(pilots.view, self._cluster.pilots.values()))))

    def resume(self) -> None:
        """Takes the messages that have been waiting, as far as it can."""
        inbox = self._inbox
        while inbox and not self.closed:
            message = inbox[0]
            if not self._ctx.lifecycle.is_ready and not isinstance(message, cp.Hello):
                return
            needs_journal = isinstance(message, cp.Watch | cp.Subscribe) or (
                isinstance(message, cp.Hello) and message.since is not None
            )
            if needs_journal and not self._controller.commit():
                return
            if type(message) is cp.Submit:
                batch: list[cp.Submit] = []
                while inbox and type(inbox[0]) is cp.Submit:
                    batch.append(inbox.popleft())  # type: ignore[arg-type]
                if len(batch) == 1:
                    self._pause.clear()
                self._submit(batch)
            else:
                self._handle(inbox.popleft())

    def _handle(self, message: cp.FromClient) -> None:
        lifecycle = self._ctx.lifecycle
        try:
            match message:
                case cp.UseContext():
                    self._context = message.context
                case cp.Answered():
                    del self._ids[: max(0, len(self._ids) - (self._serial - message.serial))]
                case cp.Stop():
                    self._stop(message)
                case cp.Prepare():
                    self._warm_workers(message.context)
                case cp.RestartWorkers():
                    self._outbox.to_agents(RetireWorkers(self.owner, busy_too=True))
                case cp.Subscribe():
                    self._subscribe(message.after)
                case cp.StopPilot():
                    self._ctx.apply(PilotStopRequested(message.stop_mode, [message.pilot]))
                case cp.Watch():
                    self._watch(message.jobs, message.own)
                case cp.Supply():
                    self._ctx.apply(Supplied(message.job, message.of, message.values))
                case cp.Pull() if message.job in self._outbox.pulls:
                    self._outbox.pulls[message.job] = message
                case cp.Request():
                    self._answer(message)
                case cp.Quit() if self.owner == lifecycle.owner:
                    lifecycle.close_within(0 if message.force else None)
                    lifecycle.is_ready = True
                case cp.Hello(since=int(since)):
                    self._known = self._ctx.journal.submitted(self.owner, self._serial, since)
        except JournalError as error:
            self.send(cp.Response(0, None, str(error)))
        self._controller.flush_soon()

    def _submit(self, batch: list[cp.Submit]) -> None:
        if self._context is None:
            self.drop()
            return
        # Those that were accepted on an earlier connection are not taken again.
        while batch:
            count = 1 if self._known else len(batch)
            if self._serial in self._known:
                job_id = self._known.pop(self._serial)
                self._ids.append(job_id)
                self.send(cp.Accepted([job_id]))
                ids = range(job_id, job_id + count_of(batch[0].task))
                self._inbox.append(cp.Watch(list(ids), own=True))
            else:
                what = (self.owner, self._serial, self._context, batch[:count])
                reply = partial(self._on_submit_result, batch)
                count = submit.take(self._ctx, *what, reply, self._ids)
            self._serial += count
            batch = batch[count:]

    def _on_submit_result(self, batch: list[cp.Submit], result: cp.Accepted | cp.Refused) -> None:
        self._ids.extend(result.jobs if isinstance(result, cp.Accepted) else [0] * result.count)
        found = list(result.found) if isinstance(result, cp.Accepted) else []
        for key_taken in submit.differing(self._ctx, batch, found):
            self.send(key_taken)
        self.send(result)
        if found:
            self._watch(found, is_own=True)

    def _stop(self, stop: cp.Stop) -> None:
        ids, cluster = stop.jobs, self._cluster
        calls: list[Span] = []
        if ids is None:
            if stop.stop_mode == "withdraw":
                self._controller.place()
            own = (job for job in cluster.jobs.values() if job.owner == self.owner)
            ids, calls = call_ranges.ids_and_spans(own)
            ids = sorted(ids + [job_id for job_id, is_own in self.watched.items() if is_own])
            if stop.stop_mode == "withdraw":
                # For `cancel_futures`, a job that finds a free slot counts as begun.
                placed = {each.job_id for each in cluster.attempts.values() if lanes.has_slot(each)}
                ids = [each for each in ids if each not in placed]
        elif stop.count > 1:
            ids, calls = [], [(first, first + stop.count - 1) for first in ids]
        self._ctx.operations.start(stop_jobs(self._controller, stop.stop_mode, ids, calls))

    def _warm_workers(self, context: Context) -> None:
        with suppress(OSError):
            self._controller.store.keep(context.files())
            for agent in self._outbox.agents.values():
                if self._cluster.nodes[agent.name].local and not self._ctx.lifecycle.closing:
                    agent.send(WarmWorkers(context))

    def _subscribe(self, after: int) -> None:
        while after and (missed := self._ctx.journal.events(None, after)):
            self.send(cp.EventBatch([views.event(*each) for each in missed]))
            after = missed[-1][0]
        self._outbox.subscribers.add(self)

    def _watch(self, ids: list[int], is_own: bool) -> None:
        cluster = self._cluster
        finals = self._ctx.journal.finals([each for each in ids if not cluster.holding(each)])
        for job_id in ids:
            job = unmade.find(cluster, job_id)
            if job is None:
                self.send(finals.get(job_id) or submit.forgotten(job_id))
                continue
            if job.owner != self.owner:
                self._outbox.watch(self, job_id, is_own)
            self.send(jobs.news_of(cluster, job, cluster.stuck_pids(job)))
            if job_id in cluster.lacking and job.owner == self.owner:
                self.send(cp.NeedValues(job_id, sorted(cluster.lacking[job_id])))
            if job_id in self._outbox.progress:
                self.send(self._outbox.progress[job_id])

    def _answer(self, request: cp.Request) -> None:
        from sexton.controller.requests import dispatch  # most pools ask nothing

        if not self._controller.commit():
            self._peer.send([dispatch.answer_without_journal(self._ctx, request)])
            return

        def answer() -> Operation:
            self.send((yield from self._response(request)))
            self._pause.clear()
            self._operations.discard(operation)

        operation = answer()
        if dispatch.may_be_dropped(request.query):
            self._operations.add(operation)
        self._ctx.operations.start(operation)

    def _response(self, request: cp.Request) -> Operation:
        from sexton.controller.requests import dispatch

        return dispatch.answer(self._ctx, request)

    def drop(self) -> None:
        """Also called when the connection ends by itself."""
        if self.closed:
            return
        self.closed = True
        self._peer.close()
        self._outbox.remove(self.owner, self)
        if self._context and self._context.pool == self.owner and self._ctx.lifecycle.owner is None:
            self._outbox.to_agents(RetireWorkers(self.owner))
        for operation in self._operations:
            self._ctx.operations.drop(operation)
        if self._outbox.pulls:
            self._ctx.operations.wake()
