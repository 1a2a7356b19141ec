"""What an agent's reports mean for a job. A report that is repeated, or stale, changes nothing."""

from typing import Any

from msgspec import structs

from sexton.core import grants, jobs, lanes, ledger
from sexton.core.events import Discard, Order
from sexton.core.state import Attempt, Gang, Job, World
from sexton.core.transitions import move
from sexton.model.jobs import Outcome, Reason
from sexton.model.records import Entry
from sexton.protocol.agent import (
    Cleaned,
    Finished,
    Returned,
    Signalled,
    Started,
    StopAttempt,
    Stopping,
    Stuck,
)

MOST_RERUNS = 5


def _running(world: World, attempt_id: int) -> Attempt | None:
    attempt = world.attempts.get(attempt_id)
    return attempt if attempt and attempt.phase == "running" else None


def on_started(world: World, event: Started) -> None:
    attempt = _running(world, event.attempt)
    if attempt and attempt.job and _begin(world, attempt):
        jobs.announce(world, attempt.job)


def on_stopping(world: World, event: Stopping) -> None:
    if attempt := _running(world, event.attempt):
        _begin(world, attempt)
        begin_stopping(world, attempt, event.cause)


def on_signalled(world: World, event: Signalled) -> None:
    attempt = _running(world, event.attempt)
    if attempt and event.index >= attempt.signals:
        attempt.signals = event.index + 1
        _begin(world, attempt)
        world.tell("signal", attempt, {"signal": event.signal, "pids": event.pids})


def on_stuck(world: World, event: Stuck) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt is None or attempt.phase not in ("running", "housekeeping"):
        return
    node = attempt.lane.node
    if node.stuck.get(attempt.id) == event.pids:
        return
    if attempt.phase == "running":
        assert attempt.job
        _begin(world, attempt)
        begin_stopping(world, attempt, None)
        if attempt.job.state == "running":
            move(world, attempt.job, "stop")
        move(world, attempt.job, "stick")
        jobs.announce(world, attempt.job, event.pids)
    node.stuck[attempt.id] = event.pids
    world.tell("stuck", attempt, {"pids": event.pids})
    ledger.refresh(world, node)


def on_finished(world: World, event: Finished) -> None:
    if attempt := _running(world, event.attempt):
        _begin(world, attempt)
        finish(world, attempt, event.outcome, housekeeping=event.housekeeping)
    elif not event.housekeeping:
        # From a later agent that has no housekeeping, and whose spool missed the first report.
        grants.on_cleaned(world, Cleaned(event.attempt))


def finish(world: World, attempt: Attempt, outcome: Outcome, *, housekeeping: bool) -> None:
    job, node = attempt.job, attempt.lane.node
    assert job
    if attempt.lane.shape:
        lanes.measure(world, attempt.lane.shape, outcome.wall_s)
    reason = attempt.cause or outcome.reason
    world.tell("finish", attempt, _describe(outcome, reason))
    attempt.phase = "housekeeping"
    if attempt.id in world.broods:
        world.orphans += world.broods[attempt.id]
    if node.stuck:
        _unstick(world, attempt, job)
    if outcome.reason == "prolog":
        grants.drain(world, node, f"for job {job.id}, {outcome.error}")
    if attempt.gang:
        _finish_rank(world, attempt.gang, attempt, outcome, reason)
    else:
        attempt.job = None
        _conclude(world, job, reason, outcome, node.name, attempt.stopped_by is not None)
    if housekeeping:
        lanes.close(world, attempt.lane)
        world.tell("housekeeping", attempt)
    else:
        grants.let_go(world, attempt)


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


def _unstick(world: World, attempt: Attempt, job: Job) -> None:
    node = attempt.lane.node
    if node.stuck.pop(attempt.id, None) is not None:
        ledger.refresh(world, node)
        others = attempt.gang.ranks if attempt.gang else []
        if not any(each.id in each.lane.node.stuck and not each.outcome for each in others):
            move(world, job, "unstick")
            if others:  # the other ranks may take long, and a client gives up on a stuck job
                jobs.announce(world, job)


def _finish_rank(
    world: World, gang: Gang, attempt: Attempt, outcome: Outcome, reason: Reason | None
) -> None:
    job = attempt.job
    assert job
    attempt.outcome = outcome
    rest = world.ranks(job)
    if reason and not any(rank.culprit for rank in gang.ranks):
        attempt.culprit = True
        for rank in rest:
            begin_stopping(world, rank, "cancel")
            world.effects.append(Order(rank.lane.node.name, StopAttempt(rank.id, "cancel")))
    if rest:
        return
    speaker = next((rank for rank in gang.ranks if rank.culprit), gang.ranks[0])
    assert speaker.outcome
    outcomes = [rank.outcome for rank in gang.ranks if rank.outcome]
    unread = [Outcome(value=each.value) for each in outcomes if each is not speaker.outcome]
    world.effects += map(Discard, unread)
    whole = structs.replace(
        speaker.outcome,
        stdout=b"",
        stderr=b"",
        cpu_s=sum(each.cpu_s for each in outcomes),
        peak_bytes=max(each.peak_bytes for each in outcomes),
        leftovers=sum(each.leftovers for each in outcomes),
        ranks=tuple(Outcome(stdout=each.stdout, stderr=each.stderr) for each in outcomes),
    )
    for rank in gang.ranks:
        rank.job = None
    reason = speaker.cause or speaker.outcome.reason
    stopped = any(rank.stopped_by for rank in gang.ranks)
    _conclude(world, job, reason, whole, speaker.lane.node.name, stopped)


def _conclude(
    world: World, job: Job, reason: Reason | None, outcome: Outcome, node: str, stopped: bool
) -> None:
    if reason is None:
        jobs.end(world, job, "succeed", None, outcome, node)
    elif not (stopped or outcome.broken) and _earns_rerun(job, reason):
        world.effects.append(Discard(outcome))
        world.unsaved.entries.append(Entry("requeue", job.id, None, None, {"reason": reason}))
        world.unsaved.requeued[job.id] = job
        jobs.requeue(world, job)
    else:
        how = "cancel" if reason in ("cancel", "kill") else "fail"
        jobs.end(world, job, how, reason, outcome, node)  # type: ignore[arg-type]


def _earns_rerun(job: Job, reason: Reason) -> bool:
    if reason in ("cancel", "kill"):  # not by its owner, so its node is leaving
        return job.options.may_rerun
    if reason in ("lost", "prolog"):
        job.losses += 1
        return job.options.may_rerun and job.losses <= MOST_RERUNS
    job.failures += 1
    return job.failures <= job.options.retries


def lose(world: World, attempt: Attempt, why: str) -> None:
    """It counts as begun, as nobody can tell."""
    assert attempt.job
    _count(attempt, attempt.job)
    finish(world, attempt, Outcome(reason="lost", error=why), housekeeping=False)


def on_returned(world: World, event: Returned) -> None:
    # From the back, so that none is granted on its way out.
    for attempt_id in sorted(event.attempts, reverse=True):
        attempt = _running(world, attempt_id)
        if attempt is None:
            continue
        job = attempt.job
        assert job
        if attempt.gang:
            lose(world, attempt, f"its rank on node {attempt.lane.node.name} never began")
            continue
        if attempt.began:
            job.attempts -= 1
            world.tell("return", attempt)
        _unstick(world, attempt, job)
        attempt.job = None
        if attempt.stopped_by or attempt.withdrawn:
            jobs.end(world, job, "cancel", attempt.stopped_by or "cancel", Outcome())
        else:
            jobs.requeue(world, job)
        lanes.close(world, attempt.lane)
        grants.let_go(world, attempt)


def begin_stopping(world: World, attempt: Attempt, cause: Reason | None) -> None:
    job = attempt.job
    assert job
    if not attempt.stopping:
        attempt.stopping, attempt.cause = True, cause
        world.tell("stopping", attempt, {"reason": cause or "leftovers"})
        lanes.close(world, attempt.lane)
    if job.state in ("queued", "running") and (cause or not attempt.gang):
        move(world, job, "stop")
        jobs.announce(world, job)


def _count(attempt: Attempt, job: Job) -> None:
    if not (attempt.began or (attempt.gang and any(rank.began for rank in attempt.gang.ranks))):
        job.attempts += 1
    attempt.began = True


def _begin(world: World, attempt: Attempt) -> bool:
    """Counts the attempt, once. Returns True if its job is running from now on."""
    job = attempt.job
    assert job
    if not attempt.began:
        _count(attempt, job)
        world.tell("start", attempt)
    if job.state != "queued":
        return False
    move(world, job, "start")
    return True
