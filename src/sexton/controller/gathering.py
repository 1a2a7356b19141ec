"""Lets the ends of jobs share a commit when they come one by one, from many slots.

A commit costs much the same for one end as for ten. So while ends come fast, a turn of the loop is
made to last a little longer than its work, and the next one finds several. The pause follows a
batch that has been committed and sent, so it holds back only what arrives meanwhile.
"""

from sexton.core.state import ClusterState
from sexton.journal.interface import Journal
from sexton.model.jobs import UNIT
from sexton.wire.loop import Loop

_MAX_TURN_S = 0.01
_COMMITS_PER_TURN = 30  # a turn lasts no longer than so many commits would
_SHARE_OF_JOB = 0.1  # nor than this much of a job, as its slot may be idle meanwhile
_MIN_ENDS = 2  # a turn that would gather fewer is not stretched
_WINDOW_S = 0.05  # over which ends are counted


def turn_s(commit_s: float, gap_s: float, slots: int) -> float:
    """How long a turn should last, if one of `slots` jobs ends every `gap_s`."""
    job_s = slots * gap_s
    longest_s = min(_MAX_TURN_S, _COMMITS_PER_TURN * commit_s, _SHARE_OF_JOB * job_s)
    return longest_s if longest_s >= _MIN_ENDS * gap_s else 0.0


class Gatherer:
    def __init__(self, loop: Loop, cluster: ClusterState, journal: Journal) -> None:
        self._loop, self._cluster, self._journal = loop, cluster, journal
        self._turn_s = self._commit_s = 0.0
        self._since, self._ended = loop.time(), journal.ended.total()  # at the window's start
        self._last_job = cluster.last_job
        self._is_awaited = False
        self._cpus, self._cpus_in_epoch = 0, -1

    def on_commit(self, began: float, *, may_pause: bool) -> None:
        now = self._loop.time()
        self._commit_s += (now - began - self._commit_s) / 8
        if self._last_job != self._cluster.last_job:
            self._last_job = self._cluster.last_job
            if not self._cluster.bucket_heap:  # no job is queued, so a caller may be waiting
                self._is_awaited, self._turn_s = True, 0.0
        if now - self._since >= _WINDOW_S:
            self._plan(now)
        if self._turn_s and may_pause:
            self._loop.stretch(self._turn_s)

    def _plan(self, now: float) -> None:
        ended = self._journal.ended.total()
        self._turn_s = 0.0
        if ended > self._ended and not self._is_awaited:
            gap_s = (now - self._since) / (ended - self._ended)
            self._turn_s = turn_s(self._commit_s, gap_s, self._busy_slots())
        self._since, self._ended, self._is_awaited = now, ended, False

    def _busy_slots(self) -> int:
        """At most. Attempts that are sent ahead have none."""
        cluster = self._cluster
        if self._cpus_in_epoch != cluster.epoch:
            self._cpus_in_epoch = cluster.epoch
            self._cpus = sum(node.total.cpus for node in cluster.nodes.values() if node.open)
        return min(len(cluster.attempts), self._cpus // UNIT)
