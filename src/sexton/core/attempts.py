"""What an agent's reports mean for a job. A report that is repeated, or stale, changes nothing."""

from typing import Any

from msgspec import structs

from sexton.core import call_ranges, gangs, grants, jobs, ladders, lanes, ledger, warm
from sexton.core.events import DiscardEffect, ReleaseEffect
from sexton.core.state import Attempt, ClusterState, Gang, JobState, NodeState
from sexton.core.transitions import move
from sexton.model.jobs import CANCELLING, Outcome, Reason
from sexton.model.pilots import PilotRecord
from sexton.model.records import EarlierOutput, EventRecord
from sexton.protocol import agent as ap

MAX_RERUNS = 5
MAX_REQUEUES = 1000  # by `requeue_on`, or a job that always exits so would never end


def _running(cluster: ClusterState, attempt_id: int) -> Attempt | None:
    attempt = cluster.attempts.get(attempt_id)
    return attempt if attempt and attempt.phase == "running" else None


def on_started(cluster: ClusterState, event: ap.Started) -> None:
    attempt = _running(cluster, event.attempt)
    if attempt and attempt.job and _begin(cluster, attempt):
        jobs.notify_owner(cluster, attempt.job)


def on_stopping(cluster: ClusterState, event: ap.Stopping) -> None:
    if attempt := _running(cluster, event.attempt):
        _begin(cluster, attempt)
        begin_stopping(cluster, attempt, event.cause)


def on_signalled(cluster: ClusterState, event: ap.Signalled) -> None:
    attempt = _running(cluster, event.attempt)
    if attempt and event.index >= attempt.signals:
        attempt.signals = event.index + 1
        _begin(cluster, attempt)
        cluster.record_event("signal", attempt, {"signal": event.signal, "pids": event.pids})


def on_stuck(cluster: ClusterState, event: ap.Stuck) -> None:
    attempt = cluster.attempts.get(event.attempt)
    if attempt is None or attempt.phase not in ("running", "housekeeping"):
        return
    node = attempt.lane.node
    if node.stuck.get(attempt.id) == event.pids:
        return
    if attempt.phase == "running":
        assert attempt.job
        _begin(cluster, attempt)
        begin_stopping(cluster, attempt, None)
        if attempt.job.state == "running":
            move(cluster, attempt.job, "stop")
        move(cluster, attempt.job, "stick")
        jobs.notify_owner(cluster, attempt.job, event.pids)
    node.stuck[attempt.id] = event.pids
    cluster.record_event("stuck", attempt, {"pids": event.pids})
    ledger.refresh(cluster, node)


def on_finished(cluster: ClusterState, event: ap.Finished) -> None:
    if attempt := _running(cluster, event.attempt):
        _begin(cluster, attempt)
        attempt.is_warm = event.is_warm
        finish(cluster, attempt, event.outcome, housekeeping=event.housekeeping)
    elif not event.housekeeping:
        # From a later agent that has no housekeeping, and whose spool missed the first report.
        grants.on_cleaned(cluster, ap.Cleaned(event.attempt))


def finish(
    cluster: ClusterState, attempt: Attempt, outcome: Outcome, *, housekeeping: bool
) -> None:
    job, node = attempt.job, attempt.lane.node
    assert job
    if attempt.lane.lane_key:
        lanes.measure(cluster, attempt.lane.lane_key, outcome.wall_s)
    reason = attempt.cause or outcome.reason
    if attempt.gang and job.options.starts_once and _has_succeeded(attempt.gang.ranks[0]):
        reason = None  # it had only to wait for that
    cluster.record_event("finish", attempt, _describe(outcome, reason))
    attempt.phase = "housekeeping"
    if attempt.id in cluster.children:
        children = cluster.children[attempt.id]
        cluster.orphans += (each for each in children if not cluster.jobs[each].options.actor)
    if attempt.lane.is_reserved:
        _on_reserved_finish(cluster, attempt, job)
    if node.stuck:
        _unstick(cluster, attempt, job)
    if outcome.reason == "prolog":
        grants.drain(cluster, node, "prolog", f"for job {job.id}, {outcome.error}")
    if attempt.gang:
        _finish_rank(cluster, attempt.gang, attempt, outcome, reason)
    else:
        attempt.job = None
        _conclude(cluster, job, reason, outcome, node, attempt.stopped_by is not None)
    if attempt.is_warm:
        warm.review(cluster, attempt.lane)
    elif housekeeping:
        lanes.close(cluster, attempt.lane)
        cluster.record_event("housekeeping", attempt)
    else:
        grants.finish_housekeeping(cluster, attempt)


def _has_succeeded(rank: Attempt) -> bool:
    return rank.outcome is not None and gangs.reason_of(rank) is None


def _on_reserved_finish(cluster: ClusterState, attempt: Attempt, job: JobState) -> None:
    attempt.lane.is_paused = False
    actor = cluster.actors.get(job.options.actor)
    if actor and (life := actor.serving) and life.lending:  # the call was stopped as it waited
        life.lending = False
        cluster.lenders[life.id] = cluster.unsaved.attempts[life.id] = life


def _describe(outcome: Outcome, reason: Reason | None) -> dict[str, Any]:
    detail: dict[str, Any] = {
        "wall_time": outcome.wall_s,
        "cpu_time": outcome.cpu_s,
        "peak_memory": outcome.peak_bytes,
    }
    if reason or outcome.leftovers:
        error = outcome.error.partition("\n")[0] if outcome.value is None else ""
        more = {"returncode": outcome.returncode, "leftovers": outcome.leftovers, "error": error}
        detail |= {name: value for name, value in ({"reason": reason} | more).items() if value}
    return detail


def _unstick(cluster: ClusterState, attempt: Attempt, job: JobState) -> None:
    node = attempt.lane.node
    if node.stuck.pop(attempt.id, None) is not None:
        ledger.refresh(cluster, node)
        others = attempt.gang.ranks if attempt.gang else []
        if not any(each.id in each.lane.node.stuck and not each.outcome for each in others):
            move(cluster, job, "unstick")
            if others:  # the other ranks may take long, and a client gives up on a stuck job
                jobs.notify_owner(cluster, job)


def _finish_rank(
    cluster: ClusterState, gang: Gang, attempt: Attempt, outcome: Outcome, reason: Reason | None
) -> None:
    job = attempt.job
    assert job
    attempt.outcome = outcome
    rest = cluster.ranks(job)
    starts_once = job.options.starts_once
    if (reason or starts_once) and not gangs.is_decided(gang):
        attempt.decides = True
        for rank in rest:
            begin_stopping(cluster, rank, "cancel")
            cluster.send(rank.lane.node, ap.StopAttempt(rank.id, "cancel"))
    if rest:
        return
    deciding = gangs.deciding_rank(gang, starts_once)
    assert deciding.outcome
    outcomes = [rank.outcome for rank in gang.ranks if rank.outcome]
    unread = [Outcome(value=each.value) for each in outcomes if each is not deciding.outcome]
    cluster.effects += map(DiscardEffect, unread)
    whole = structs.replace(
        deciding.outcome,
        stdout=b"",
        stderr=b"",
        cpu_s=sum(each.cpu_s for each in outcomes),
        peak_bytes=max(each.peak_bytes for each in outcomes),
        leftovers=sum(each.leftovers for each in outcomes),
        results=next((each.results for each in outcomes if each.results), b""),
        ranks=tuple(Outcome(stdout=each.stdout, stderr=each.stderr) for each in outcomes),
    )
    for rank in gang.ranks:
        rank.job = None
    reason = gangs.reason_of(deciding)
    if reason in CANCELLING:  # the ranks were stopped together, and any may ask to run again
        codes = (each.returncode for each in outcomes if each.returncode in job.options.requeue_on)
        whole.returncode = next(codes, outcomes[0].returncode if starts_once else whole.returncode)
    stopped = any(rank.stopped_by for rank in gang.ranks)
    _conclude(cluster, job, reason, whole, deciding.lane.node, stopped)


def _conclude(
    cluster: ClusterState,
    job: JobState,
    reason: Reason | None,
    outcome: Outcome,
    node: NodeState,
    stopped: bool,
) -> None:
    if reason == "preempted" and _was_killed(cluster.pilots.get(node.info.pilot or 0)):
        reason = "kill"  # its engine's signal reached the agent before our own word did
    if reason is None:
        jobs.end(cluster, job, "succeed", None, outcome, node.name)
    elif not (stopped or outcome.broken) and _may_rerun(job, reason, outcome):
        output = Outcome(stdout=outcome.stdout, stderr=outcome.stderr, ranks=outcome.ranks)
        cluster.unsaved.outputs.append(EarlierOutput(job.id, job.attempts, output))
        cluster.effects += DiscardEffect(Outcome(value=outcome.value)), ReleaseEffect(output)
        cluster.log(EventRecord("requeue", job.id, detail={"reason": reason}))
        cluster.unsaved.requeued[job.id] = job
        jobs.requeue(cluster, job)
    else:
        jobs.end(
            cluster, job, "cancel" if reason in CANCELLING else "fail", reason, outcome, node.name
        )


def _was_killed(pilot: PilotRecord | None) -> bool:
    return pilot is not None and pilot.stop_mode == "kill" and not pilot.ran_out


def _may_rerun(job: JobState, reason: Reason, outcome: Outcome) -> bool:
    asks = outcome.returncode in job.options.requeue_on and reason not in ("timeout", "memory")
    if asks and job.attempts - job.failures - job.losses <= MAX_REQUEUES:
        return True
    if reason in CANCELLING:  # not by its owner, so its node is leaving
        return job.options.may_rerun
    if reason in ("lost", "prolog") or (job.options.actor and reason in ("exit", "signal")):
        job.losses += 1
        return job.options.may_rerun and job.losses <= MAX_RERUNS
    if ladders.climb(job, reason):
        return True
    job.failures += 1
    return job.failures <= job.options.retries


def lose(cluster: ClusterState, attempt: Attempt, why: str) -> None:
    """It counts as begun, as nobody can tell."""
    for each in reversed(call_ranges.one_by_one(cluster, attempt)):
        assert each.job
        _count(each, each.job)
        finish(cluster, each, Outcome(reason="lost", error=why), housekeeping=False)


def on_returned(cluster: ClusterState, event: ap.Returned) -> None:
    # From the back, so that none is granted on its way out.
    for attempt_id in sorted(event.attempts, reverse=True):
        attempt = _running(cluster, attempt_id)
        if attempt is None:
            continue
        job = attempt.job
        assert job
        if attempt.gang and gangs.is_decided(attempt.gang):
            finish(cluster, attempt, Outcome(reason="cancel"), housekeeping=False)
            continue
        if attempt.gang:
            lose(cluster, attempt, f"its rank on node {attempt.lane.node.name} never began")
            continue
        if attempt.began:
            job.attempts -= 1
            cluster.record_event("return", attempt)
        _unstick(cluster, attempt, job)
        attempt.job = None
        if attempt.stopped_by or attempt.withdrawn:
            jobs.end(cluster, job, "cancel", attempt.stopped_by or "cancel", Outcome())
        else:
            jobs.requeue(cluster, job)
        if not (attempt.need.warm and (attempt.stopped_by or attempt.withdrawn)):
            lanes.close(cluster, attempt.lane)
        grants.finish_housekeeping(cluster, attempt)


def begin_stopping(cluster: ClusterState, attempt: Attempt, cause: Reason | None) -> None:
    job = attempt.job
    assert job
    if not attempt.stopping:
        attempt.stopping, attempt.cause = True, cause
        cluster.record_event("stopping", attempt, {"reason": cause or "leftovers"})
        lanes.close(cluster, attempt.lane)
    if job.state in ("queued", "running") and (cause or not attempt.gang):
        move(cluster, job, "stop")
        jobs.notify_owner(cluster, job)


def _count(attempt: Attempt, job: JobState) -> None:
    if not (attempt.began or (attempt.gang and any(rank.began for rank in attempt.gang.ranks))):
        job.attempts += 1
    attempt.began = True


def _begin(cluster: ClusterState, attempt: Attempt) -> bool:
    """Counts the attempt, once. Returns True if its job is running from now on."""
    job = attempt.job
    assert job
    if not attempt.began:
        _count(attempt, job)
        cluster.record_event("start", attempt)
        if attempt.lane.is_reserved and attempt.lane.start_s is None:
            attempt.lane.start_s = cluster.now - attempt.lane.opened_at
    if job.state != "queued":
        return False
    move(cluster, job, "start")
    return True
