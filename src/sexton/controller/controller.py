"""Applies events to the core, places jobs, commits, and sends the effects.

All the events of one turn of the loop are applied first. Then free resources are placed, the whole
batch is committed, and only then do the effects leave, in one write for each connection. While the
journal cannot be written, nothing leaves but requests to stop, which are safe to forget.
"""

from collections.abc import Callable
from functools import partial

from sexton import core
from sexton.controller.gathering import Gatherer
from sexton.controller.operations import Operations
from sexton.controller.outbox import Outbox
from sexton.core import events, placement, records
from sexton.core.state import ClusterState, Unsaved
from sexton.journal.interface import Journal, JournalError
from sexton.model.tasks import values_of
from sexton.protocol.client import NeedValues
from sexton.store.value_store import ValueStore
from sexton.wire.loop import Callback, Loop, Timer

_RETRY_S = 0.5


class Controller:
    def __init__(
        self, loop: Loop, cluster: ClusterState, journal: Journal, store: ValueStore
    ) -> None:
        self.loop = loop
        self.cluster = cluster
        self.journal = journal
        self.store = store
        self.flush_soon: Callback = partial(loop.soon, self.flush)
        self.outbox = Outbox(store, self.flush_soon)
        self.operations = Operations(loop, self._settle, self.flush_soon)
        self.commit_listeners: list[Callable[[Unsaved], None]] = []
        self.flush_listeners: list[Callback] = []  # these run after every batch, so must be cheap
        self.commit_error = ""  # why the last commit failed
        self.shortages: dict[str, str] = {}  # what this process cannot do for now, and why
        self.is_placing = True
        self._changes = partial(records.pending, cluster)
        self._gatherer = Gatherer(loop, cluster, journal)
        self._retry_timer, self._range_timer = Timer(loop), Timer(loop)

    @property
    def journal_error(self) -> str:
        """Why no job is taken or started for now."""
        full = "the disk of the state directory is full" if self.journal.is_disk_full else ""
        return self.commit_error or full

    def apply(self, event: events.Event) -> None:
        # Effects are addressed now. A connection made later learns of them by reconciling.
        outbox, needed = self.outbox, []
        for effect in core.apply(self.cluster, event, self.loop.time()):
            if type(effect) is events.ToClientEffect:
                outbox.about_job(effect.owner, effect.message)
            elif type(effect) is events.ToAgentEffect:
                if agent := outbox.agents.get(effect.node):
                    agent.send(effect.message, effect.context)
            elif type(effect) is events.DiscardEffect:
                self.store.discard_after_commit(effect.outcome)
            elif type(effect) is events.ReleaseEffect:
                self.store.release_after_commit(effect.outcome)
            elif type(effect) is events.DisconnectEffect and effect.node in outbox.agents:
                outbox.agents[effect.node].drop()
            elif type(effect) is events.ValuesNeededEffect:
                needed.append(effect)
        for effect in needed:
            self._supply(effect.job, effect.of)
        self.flush_soon()

    def _supply(self, job_id: int, of: list[int]) -> None:
        """From the journal or, if that keeps no results, from the job's client."""
        finals = self.journal.finals(of)
        for each in finals.values():
            self.apply(events.Supplied(job_id, each.job, values_of(each.outcome), each.node))
        job = self.cluster.jobs.get(job_id)
        if (
            job
            and job_id in self.cluster.lacking
            and (client := self.outbox.clients.get(job.owner))
        ):
            client.send(NeedValues(job_id, sorted(self.cluster.lacking[job_id])))

    def place(self) -> None:
        if placement.has_work(self.cluster) and self.is_placing and not self.journal_error:
            self.apply(events.Place())

    def commit(self) -> bool:
        """Returns whether the journal now has all that the core has."""
        cluster, unsaved = self.cluster, self.cluster.unsaved
        if records.is_saved(cluster):
            return True
        if self.commit_error:
            return False
        began = self.loop.time()
        self.store.before_commit()
        groups = records.pending_groups(cluster)
        try:
            self.journal.commit(
                cluster.last_job, unsaved.event_count, unsaved.finals, groups, self._changes
            )
        except JournalError as error:
            self.commit_error = str(error)
            self.flush_soon()
            return False
        records.mark_saved(cluster)
        self._gatherer.on_commit(began, may_pause=not self.operations.has_steps)
        self.outbox.publish(unsaved, self.journal.last_event)
        for listener in self.commit_listeners:
            listener(unsaved)
        return True

    def _settle(self) -> bool:
        """Placing comes first, or it would need a commit of its own."""
        self.place()
        return self.commit()

    def flush(self) -> None:
        """Ends a batch."""
        is_committed = self._settle()
        self.loop.cancel_soon(self.flush)
        if is_committed:
            self.outbox.flush()
            self.store.after_commit(self.cluster.argument_files)
        else:
            for agent in self.outbox.agents.values():
                agent.flush_stops()
        if self.journal_error and not self._retry_timer.is_set:
            self._retry_timer.set(_RETRY_S, self._retry)
        if self.cluster.ending_ranges and is_committed and not self._range_timer.is_set:
            self._range_timer.set(0, lambda: self.apply(events.EndRanges()))
        if self.operations.running:
            self.operations.wake()
        for listener in self.flush_listeners:
            listener()

    def _retry(self) -> None:
        self.commit_error = ""
        self.journal.renew_reserve()
        self.flush()
        self.outbox.resume_clients()
