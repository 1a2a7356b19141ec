"""Adds a job to the state, queues it again, and ends it."""

from sexton.core import queues
from sexton.core.events import ToClientEffect
from sexton.core.state import ClusterState, JobState
from sexton.core.transitions import Move, move
from sexton.model.jobs import Final, Outcome, Reason
from sexton.model.records import EventRecord
from sexton.protocol.client import Changed


def add(cluster: ClusterState, job: JobState) -> None:
    """Of the jobs that it comes after, those that are not live count as done."""
    if job.options.after:
        for earlier in cluster.jobs.keys() & job.options.after:
            cluster.dependants.setdefault(earlier, []).append(job.id)
            job.waits += 1
            job.state = "waiting"
    cluster.jobs[job.id] = job
    cluster.counts[job.state] += 1
    if job.options.key is not None:
        cluster.keys[job.options.key] = job.id
    if job.options.parent:
        cluster.children.setdefault(job.options.parent, set()).add(job.id)
    queues.add(cluster, job)


def notify_owner(cluster: ClusterState, job: JobState, pids: tuple[int, ...] = ()) -> None:
    cluster.effects.append(ToClientEffect(job.owner, Changed(job.id, job.state, pids)))


def requeue(cluster: ClusterState, job: JobState) -> None:
    was, job.attempt = job.state, None
    move(cluster, job, "requeue")
    queues.enqueue(cluster, job)
    if was != job.state:
        notify_owner(cluster, job)


def end(
    cluster: ClusterState,
    job: JobState,
    how: Move,
    reason: Reason | None,
    outcome: Outcome,
    node: str | None = None,
) -> None:
    _end(cluster, job, how, reason, outcome, node)
    ended = [job] if job.id in cluster.dependants else []
    for earlier in ended:
        for job_id in cluster.dependants.pop(earlier.id, ()):
            later = cluster.jobs.get(job_id)
            if later and earlier.state != "done":
                _end(cluster, later, "fail", "dependency", failed_dependency(earlier.id), None)
                ended.append(later)
            elif later:
                later.waits -= 1
                if not later.waits:
                    move(cluster, later, "ready")
                    queues.enqueue(cluster, later)
                    notify_owner(cluster, later)


def failed_dependency(job_id: int) -> Outcome:
    return Outcome(reason="dependency", error=f"it comes after job {job_id}, which was not done")


def _end(
    cluster: ClusterState,
    job: JobState,
    how: Move,
    reason: Reason | None,
    outcome: Outcome,
    node: str | None,
) -> None:
    move(cluster, job, how)
    del cluster.jobs[job.id]
    key = job.options.key
    if key is not None and cluster.keys.get(key) == job.id:
        del cluster.keys[key]
    if parent := job.options.parent:
        cluster.children[parent].discard(job.id)
        if not cluster.children[parent]:
            del cluster.children[parent]
    queues.remove(cluster, job)
    final = Final(job.id, job.state, reason, job.attempts, outcome, node)
    cluster.unsaved.finals.append(final)
    detail = {"reason": reason} if reason else None
    cluster.log(EventRecord(job.state, job.id, None, None, detail))
    cluster.effects.append(ToClientEffect(job.owner, final))
