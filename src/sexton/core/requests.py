"""What clients ask for: new jobs, and the three ways to stop one."""

from sexton.core import attempts, placement
from sexton.core.events import Notice, Order, StopRequested, Submitted
from sexton.core.state import Job, World
from sexton.model.jobs import Outcome, Reason, Unsendable
from sexton.model.messages import Accepted, StopAttempt


def on_submitted(world: World, event: Submitted) -> None:
    ids = list(range(world.last_job + 1, world.last_job + 1 + len(event.submits)))
    world.last_job += len(ids)
    world.effects.append(Notice(event.owner, Accepted(ids)))
    for job_id, submit in zip(ids, event.submits, strict=True):
        job = Job(job_id, event.owner, event.context, submit.task, submit.options)
        world.jobs[job_id] = job
        if isinstance(job.task, Unsendable):
            outcome = Outcome(reason="exception", error=job.task.error)
            attempts.end(world, job, "fail", "exception", outcome)
        else:
            placement.enqueue(world, job)


def on_stop_requested(world: World, event: StopRequested) -> None:
    reason: Reason = "kill" if event.verb == "kill" else "cancel"
    for job_id in event.jobs:
        job = world.jobs.get(job_id)
        if job is None or (event.verb == "withdraw" and (job.state != "queued" or job.attempts)):
            continue
        if job.attempt is None:
            attempts.end(world, job, "cancel", reason, Outcome())
            continue
        attempt = world.attempts[job.attempt]
        if event.verb == "withdraw":
            attempt.withdrawn = True
        else:
            attempt.stopped_by = attempt.stopped_by or reason
            attempts.begin_stopping(world, attempt, reason)
        order = StopAttempt(attempt.id, attempt.lane.id, event.verb)
        world.effects.append(Order(attempt.lane.node.name, order))
