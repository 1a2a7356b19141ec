"""Makes the jobs of a range, a few at a time, so that a million queued ones cost next to nothing.

The last job that was made stands in the queue for all the rest. When it is placed or ends, the next
few are made. So a range keeps its place among other jobs, by priority and by turn.
"""

from sexton.core import dependencies, jobs, unmade
from sexton.core.events import EndRanges
from sexton.core.state import ClusterState, GroupState, JobState, RangeState
from sexton.core.transitions import Move
from sexton.model import resources
from sexton.model.jobs import Outcome
from sexton.model.records import EventRecord, RangeRecord

MADE_AT_ONCE = 128
ENDED_AT_ONCE = 1000


def add(cluster: ClusterState, record: RangeRecord, group: GroupState) -> RangeState:
    need = resources.need_of(record.pattern.spec.options, None, shared=cluster.shared)
    added = cluster.ranges[record.pattern.id] = RangeState(record, group, need)
    if record.ending:
        cluster.ending_ranges[added] = None
    return added


def register(cluster: ClusterState, of: RangeState) -> None:
    """Counts its jobs, and has them wait for what they come after."""
    pattern = of.record.pattern
    dependencies.register(cluster, of, pattern.id, pattern.spec.options)
    unmade.count(cluster, of, of.record.size())


def resume(cluster: ClusterState, of: RangeState) -> None:
    """After a restart. It makes nothing, as a mere reader of the journal comes here too."""
    last = cluster.jobs.get(of.record.unmade[0][0] - 1) if of.record.unmade else None
    if last and last.attempt is None and not last.attempts:
        cluster.last_made[last.id] = of
    else:
        cluster.due_ranges[of] = None


def _make(cluster: ClusterState, of: RangeState, job_id: int) -> JobState:
    job = unmade.job(of, job_id)
    unmade.count(cluster, of, -1)
    cluster.unsaved.new_jobs.append(job)
    cluster.log(EventRecord("submit", job_id))
    jobs.add(cluster, job)
    return job


def _save(cluster: ClusterState, of: RangeState) -> None:
    record = of.record
    cluster.unsaved.ranges[record.pattern.id] = of
    if not record.ending:
        cluster.ending_ranges.pop(of, None)
        if not record.unmade:
            del cluster.ranges[record.pattern.id]


def make_next(cluster: ClusterState, of: RangeState) -> None:
    if not (spans := of.record.unmade):
        return
    first, end = spans.pop(0)
    last = min(end, first + MADE_AT_ONCE - 1)
    if last < end:
        spans.insert(0, (last + 1, end))
    for job_id in range(first, last + 1):
        jobs.admit(cluster, _make(cluster, of, job_id))
    if spans:
        cluster.last_made[last] = of
    _save(cluster, of)


def make_due(cluster: ClusterState) -> None:
    while cluster.due_ranges:
        make_next(cluster, cluster.due_ranges.popitem()[0])


def end_next(cluster: ClusterState, of: RangeState) -> None:
    ending = of.record.ending
    first, end, outcome = ending.pop(0)
    last = min(end, first + ENDED_AT_ONCE - 1)
    if last < end:
        ending.insert(0, (last + 1, end, outcome))
    how: Move = "fail" if outcome.reason == "dependency" else "cancel"
    shown = outcome if outcome.error else Outcome()
    for job_id in range(first, last + 1):
        jobs.end(cluster, _make(cluster, of, job_id), how, outcome.reason, shown)
    _save(cluster, of)


def on_end_ranges(cluster: ClusterState, _: EndRanges) -> None:
    if cluster.ending_ranges:  # the newest first, as it may come after the others
        end_next(cluster, next(reversed(cluster.ending_ranges)))
