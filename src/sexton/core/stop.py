"""Stops and signals jobs, as their clients ask, and stops groups that have failed too often."""

from sexton.core import attempts, call_ranges, jobs, unmade
from sexton.core.events import OwnerDied, SignalRequested, StopRequested
from sexton.core.state import ClusterState, GroupState
from sexton.model.jobs import Outcome, Reason
from sexton.protocol.agent import SignalAttempt, StopAttempt


def on_stop_requested(cluster: ClusterState, event: StopRequested) -> None:
    reason: Reason = "kill" if event.stop_mode == "kill" else "cancel"
    if cluster.ranges:
        single = [(each, each) for each in event.jobs if each not in cluster.jobs]
        for span in (*event.unmade, *single):
            if of := cluster.range_of(span[0]):
                unmade.end(cluster, of, span, Outcome(reason=reason))
    ids = event.jobs
    if cluster.call_ranges or event.calls:
        ids = call_ranges.within(cluster, [*((each, each) for each in ids), *event.calls])
    # From the back, so that a dependant is cancelled with the rest, and does not fail of them.
    for job_id in sorted(ids, reverse=True):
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
            cluster.send(attempt.lane.node, StopAttempt(attempt.id, event.stop_mode, job.count))


def too_many_failures(group: GroupState) -> Outcome:
    record = group.record
    limit = f"{record.max_fails:,} failure{'s' * (record.max_fails != 1)}"
    return Outcome(reason="cancel", error=f"group {record.name} reached its limit of {limit}")


def stop_failing_groups(cluster: ClusterState) -> None:
    while cluster.failing_groups:
        group = cluster.failing_groups.popitem()[0]
        outcome = too_many_failures(group)
        for of in cluster.ranges.values():
            if of.group is group:
                unmade.end_all(cluster, of, outcome)
        members = [job for job in cluster.jobs.values() if job.group is group] if group.live else []
        for job in sorted(members, key=lambda each: -each.id):
            if job.attempt is None and job.id in cluster.jobs:
                jobs.end(cluster, job, "cancel", "cancel", outcome)
        ids, calls = call_ranges.ids_and_spans(members)
        on_stop_requested(cluster, StopRequested("cancel", ids, calls=calls))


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
        is_meant = job and (attempt.id == job.attempt or not job.options.starts_once)
        if attempt.began and is_meant:
            message = SignalAttempt(attempt.id, event.signal)
            cluster.send(attempt.lane.node, message)
