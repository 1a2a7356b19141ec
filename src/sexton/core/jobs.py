"""A job's entry into the world, its return to the queue, and its end."""

from sexton.core import queues
from sexton.core.events import Notice
from sexton.core.state import Job, World
from sexton.core.transitions import Move, move
from sexton.model.jobs import Outcome, Reason
from sexton.model.records import Entry
from sexton.protocol.client import Changed, Final


def admit(world: World, job: Job) -> None:
    """Of the jobs that it comes after, those that are not live count as done."""
    if job.options.after:
        for earlier in world.jobs.keys() & job.options.after:
            world.dependants.setdefault(earlier, []).append(job.id)
            job.waits += 1
            job.state = "waiting"
    world.jobs[job.id] = job
    world.counts[job.state] += 1
    if job.options.key is not None:
        world.keys[job.options.key] = job.id
    if job.options.parent:
        world.broods.setdefault(job.options.parent, set()).add(job.id)
    queues.admit(world, job)


def announce(world: World, job: Job, pids: tuple[int, ...] = ()) -> None:
    world.effects.append(Notice(job.owner, Changed(job.id, job.state, pids)))


def requeue(world: World, job: Job) -> None:
    was, job.attempt = job.state, None
    move(world, job, "requeue")
    queues.enqueue(world, job)
    if was != job.state:
        announce(world, job)


def end(
    world: World,
    job: Job,
    how: Move,
    reason: Reason | None,
    outcome: Outcome,
    node: str | None = None,
) -> None:
    _end(world, job, how, reason, outcome, node)
    ended = [job] if job.id in world.dependants else []
    for earlier in ended:
        for job_id in world.dependants.pop(earlier.id, ()):
            later = world.jobs.get(job_id)
            if later and earlier.state != "done":
                _end(world, later, "fail", "dependency", spoilt_by(earlier.id), None)
                ended.append(later)
            elif later:
                later.waits -= 1
                if not later.waits:
                    move(world, later, "ready")
                    queues.enqueue(world, later)
                    announce(world, later)


def spoilt_by(job_id: int) -> Outcome:
    return Outcome(reason="dependency", error=f"it comes after job {job_id}, which was not done")


def _end(
    world: World, job: Job, how: Move, reason: Reason | None, outcome: Outcome, node: str | None
) -> None:
    move(world, job, how)
    del world.jobs[job.id]
    key = job.options.key
    if key is not None and world.keys.get(key) == job.id:
        del world.keys[key]
    if parent := job.options.parent:
        world.broods[parent].discard(job.id)
        if not world.broods[parent]:
            del world.broods[parent]
    queues.dismiss(world, job)
    final = Final(job.id, job.state, reason, job.attempts, outcome, node)
    world.unsaved.finals.append(final)
    detail = {"reason": reason} if reason else None
    world.unsaved.entries.append(Entry(job.state, job.id, None, None, detail))
    world.effects.append(Notice(job.owner, final))
