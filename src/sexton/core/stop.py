"""Stops and signals jobs, as their clients ask."""

from sexton.core import attempts, jobs
from sexton.core.events import OwnerDied, SignalRequested, StopRequested
from sexton.core.state import ClusterState
from sexton.model.jobs import Outcome, Reason
from sexton.protocol.agent import SignalAttempt, StopAttempt


def on_stop_requested(cluster: ClusterState, event: StopRequested) -> None:
    reason: Reason = "kill" if event.stop_mode == "kill" else "cancel"
    # From the back, so that a dependant is cancelled with the rest, and does not fail of them.
    for job_id in sorted(event.jobs, reverse=True):
        job = cluster.jobs.get(job_id)
        if job is None:
            continue
        ranks = cluster.ranks(job)
        if event.stop_mode == "withdraw" and (
            job.state not in ("waiting", "queued") or job.attempts or (ranks and ranks[0].gang)
        ):
            continue
        if not ranks:
            jobs.end(cluster, job, "cancel", reason, Outcome())
        for attempt in ranks:
            if event.stop_mode == "withdraw":
                attempt.withdrawn = True
                cluster.unsaved.attempts[attempt.id] = attempt
            elif not attempt.stopped_by or (reason == "kill" and not attempt.killed):
                attempt.stopped_by = attempt.stopped_by or reason
                attempt.killed = reason == "kill"
                cluster.record_event(reason, attempt)
                attempts.begin_stopping(cluster, attempt, reason)
            cluster.send(attempt.lane.node, StopAttempt(attempt.id, event.stop_mode))


def on_owner_died(cluster: ClusterState, event: OwnerDied) -> None:
    for job_id in sorted(event.jobs, reverse=True):
        if job := cluster.jobs.get(job_id):
            if job.attempt is None:
                jobs.end(cluster, job, "cancel", "cancel", Outcome())
            for attempt in cluster.ranks(job):
                attempt.stopped_by = attempt.stopped_by or "cancel"
                cluster.unsaved.attempts[attempt.id] = attempt


def on_signal_requested(cluster: ClusterState, event: SignalRequested) -> None:
    job = cluster.jobs.get(event.job)
    for attempt in cluster.ranks(job) if job else ():
        if attempt.began:
            message = SignalAttempt(attempt.id, event.signal)
            cluster.send(attempt.lane.node, message)
