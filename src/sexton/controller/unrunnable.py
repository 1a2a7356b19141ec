"""Tells a private pool's client of queued jobs that none of its nodes and pilots can ever run.

The jobs stay queued, as the client may yet add a pilot. It is given a moment to do so.
"""

from collections.abc import Callable
from itertools import chain, islice

from sexton.core import prospects, queues
from sexton.core.state import ClusterState
from sexton.model.resources import Requirements
from sexton.protocol.client import Unrunnable
from sexton.wire.loop import Loop, Timer

_LOOK_S = 0.25
# A need is reported once so many looks in a row have found it unmet.
_LOOKS = 2
_LOOKS_WITHOUT_PILOTS = 8
_MAX_NEEDS = 100  # in one look
_MAX_WARNINGS = 10


class UnrunnableJobs:
    def __init__(
        self, loop: Loop, cluster: ClusterState, tell: Callable[[Unrunnable], None]
    ) -> None:
        self._cluster = cluster
        self._tell = tell
        self._timer = Timer(loop)
        self._looks: dict[Requirements, int] = {}
        self._told: set[str] = set()

    def watch(self) -> None:
        """After every batch, so it must be cheap."""
        cluster = self._cluster
        if cluster.buckets and (cluster.pilots or cluster.unschedulable) and not self._timer.is_set:
            self._timer.set(_LOOK_S, self._look)

    def _look(self) -> None:
        cluster, earlier, self._looks = self._cluster, self._looks, {}
        unmet = set()
        for bucket in islice(
            chain(cluster.unschedulable, reversed(cluster.buckets.values())), _MAX_NEEDS
        ):
            job = queues.some_job(cluster, bucket)
            if not (job and (why := prospects.why_never(cluster, bucket.need))):
                continue
            unmet.add(why)
            looks = self._looks[bucket.need] = earlier.get(bucket.need, 0) + 1
            is_due = looks >= (_LOOKS if cluster.pilots else _LOOKS_WITHOUT_PILOTS)
            if is_due and why not in self._told and len(self._told) < _MAX_WARNINGS:
                self._told.add(why)
                self._tell(Unrunnable(job.id, job.name, why))
        self._told &= unmet
        self.watch()
