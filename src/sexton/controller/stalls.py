"""Tells a private pool's client that it waits in vain, or has jobs that nothing can ever run.

Such jobs stay queued, as the client may yet add a pilot. It is given a moment to do so.
"""

from itertools import chain, islice

from sexton.controller.controller import Controller
from sexton.core import explain, pilots, prospects, queues, stalls
from sexton.core.state import ClusterState, JobState
from sexton.model.pilots import PilotRecord
from sexton.model.resources import Requirements
from sexton.protocol.client import Unrunnable, WaitsForActors
from sexton.wire.loop import Timer

_CHECK_S = 0.25
_ACTORS_CHECK_S = 1.0
# A need is reported once so many checks in a row have found it unmet.
_CHECKS = 2
_CHECKS_WITHOUT_PILOTS = 8
_MAX_NEEDS = 100  # in one check
_MAX_WARNINGS = 10


class StallWatch:
    def __init__(self, controller: Controller, owner: int) -> None:
        self._controller, self._cluster, self._owner = controller, controller.cluster, owner
        self._timer = Timer(controller.loop)
        self._stall = ""  # the last that was sent
        self._unmet: dict[Requirements, int] = {}
        self._warned: set[str] = set()

    def review(self) -> None:
        cluster = self._cluster
        if cluster.buckets and (cluster.pilots or cluster.unschedulable) and not self._timer.is_set:
            self._timer.set(_CHECK_S, self._check_needs)
        if (cluster.unschedulable or self._stall) and not self._controller.commit_error:
            stalled, client = stalls.find(cluster), self._controller.outbox.clients.get(self._owner)
            if client and stalled.why != self._stall:
                self._stall = stalled.why
                client.send(stalled)

    def _check_needs(self) -> None:
        cluster, earlier, self._unmet = self._cluster, self._unmet, {}
        client, reasons = self._controller.outbox.clients.get(self._owner), set()
        buckets = chain(cluster.unschedulable, reversed(cluster.buckets.values()))
        for bucket in islice(buckets, _MAX_NEEDS):
            job = queues.some_job(cluster, bucket)
            if not (job and (why := prospects.why_never(cluster, bucket.need))):
                continue
            reasons.add(why)
            checks = self._unmet[bucket.need] = earlier.get(bucket.need, 0) + 1
            is_due = checks >= (_CHECKS if cluster.pilots else _CHECKS_WITHOUT_PILOTS)
            if is_due and why not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(why)
                if client and self._controller.is_placing:
                    client.send(Unrunnable(job.id, job.name, why))
        self._warned &= reasons
        self.review()


class ActorWatch:
    """Tells the clients of jobs that cannot start while the actors live."""

    def __init__(self, controller: Controller, owner: int | None) -> None:
        """The `owner` of a private pool also hears of the jobs that its jobs have submitted."""
        self._controller, self._cluster, self._owner = controller, controller.cluster, owner
        self._timer = Timer(controller.loop)

    def review(self) -> None:
        cluster = self._cluster
        if cluster.actors and (cluster.buckets or cluster.dependants) and not self._timer.is_set:
            self._timer.set(_ACTORS_CHECK_S, self._check)

    def _check(self) -> None:
        cluster, clients = self._cluster, self._controller.outbox.clients
        for bucket in list(islice(cluster.buckets.values(), _MAX_NEEDS)):
            job = queues.some_job(cluster, bucket)
            if not job or any(map(_may_bring_nodes, cluster.live_pilots.values())):
                continue
            why = explain.why_actors_block(cluster, bucket.need) or ""
            client = clients.get(self._owner or job.owner)
            if client and (why or (self._owner and bucket in cluster.unschedulable)):
                client.send(WaitsForActors(job.id, job.name, why))
        if (owner := clients.get(self._owner or 0)) and (life := _awaited_life(cluster)):
            owner.send(WaitsForActors(life.id, life.name, ""))
        self.review()


def _awaited_life(cluster: ClusterState) -> JobState | None:
    """An actor whose end some job waits for, once nothing is queued and only actors run."""
    running = (attempt.job for attempt in cluster.attempts.values() if attempt.job)
    if cluster.buckets or not all(job.options.is_actor for job in running):
        return None
    awaited = (n for n in cluster.actors if n in cluster.dependants and n in cluster.jobs)
    return next((cluster.jobs[n] for n in awaited), None)


def _may_bring_nodes(pilot: PilotRecord) -> bool:
    return pilot.request.auto or bool(pilots.nodes_to_come(pilot))
