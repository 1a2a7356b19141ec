"""What an agent's reports mean for a job. A report on an attempt that is over changes nothing."""

from sexton.core import placement
from sexton.core.events import Discard, Notice
from sexton.core.state import Attempt, Job, World
from sexton.core.transitions import Move, move
from sexton.model.jobs import Outcome, Reason
from sexton.model.messages import Changed, Final, Finished, Returned, Started, Stopping, Stuck

MOST_RERUNS = 5


def on_started(world: World, event: Started) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt and _begin(attempt):
        announce(world, attempt.job)


def on_stopping(world: World, event: Stopping) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt:
        _begin(attempt)
        begin_stopping(world, attempt, event.cause)


def on_stuck(world: World, event: Stuck) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt:
        _begin(attempt)
        begin_stopping(world, attempt, None)
        move(attempt.job, "stick")
        announce(world, attempt.job, event.pids)


def on_finished(world: World, event: Finished) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt is None:
        return
    job, outcome = attempt.job, event.outcome
    _begin(attempt)
    placement.measure(world, attempt.lane.shape, outcome.wall_s)
    if job.state == "stuck":
        move(job, "unstick")
    reason = attempt.cause or outcome.reason
    if reason is None:
        end(world, job, "succeed", None, outcome)
    elif reason in ("cancel", "kill"):
        end(world, job, "cancel", reason, outcome)
    elif attempt.stopped_by or outcome.broken or not _earns_rerun(job, reason):
        end(world, job, "fail", reason, outcome)
    else:
        world.effects.append(Discard(outcome))
        _requeue(world, job)
    placement.vacate(world, attempt)


def on_returned(world: World, event: Returned) -> None:
    # From the back, so that none is granted on its way out.
    for attempt_id in sorted(event.attempts, reverse=True):
        attempt = world.attempts.get(attempt_id)
        if attempt is None:
            continue
        job = attempt.job
        job.attempts -= attempt.began
        if job.state == "stuck":
            move(job, "unstick")
        if attempt.stopped_by or attempt.withdrawn:
            end(world, job, "cancel", attempt.stopped_by or "cancel", Outcome())
        else:
            _requeue(world, job)
        placement.close(world, attempt.lane)
        placement.vacate(world, attempt)


def begin_stopping(world: World, attempt: Attempt, cause: Reason | None) -> None:
    if attempt.job.state in ("queued", "running"):
        attempt.cause = cause
        move(attempt.job, "stop")
        placement.close(world, attempt.lane)
        announce(world, attempt.job)


def end(world: World, job: Job, how: Move, reason: Reason | None, outcome: Outcome) -> None:
    move(job, how)
    del world.jobs[job.id]
    world.effects.append(Notice(job.owner, Final(job.id, job.state, reason, job.attempts, outcome)))


def announce(world: World, job: Job, pids: tuple[int, ...] = ()) -> None:
    world.effects.append(Notice(job.owner, Changed(job.id, job.state, pids)))


def _begin(attempt: Attempt) -> bool:
    """Counts the attempt, once. Returns True if its job is running from now on."""
    job = attempt.job
    if not attempt.began:
        attempt.began = True
        job.attempts += 1
    if job.state != "queued":
        return False
    move(job, "start")
    return True


def _earns_rerun(job: Job, reason: Reason) -> bool:
    if reason == "lost":
        job.losses += 1
        return job.options.retries > 0 and job.losses <= MOST_RERUNS
    job.failures += 1
    return job.failures <= job.options.retries


def _requeue(world: World, job: Job) -> None:
    was = job.state
    move(job, "requeue")
    placement.enqueue(world, job)
    if was != job.state:
        announce(world, job)
