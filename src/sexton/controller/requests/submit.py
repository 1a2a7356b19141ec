"""Decides of each submit whether it is a new job, a job that exists, or refused."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from sexton.controller.controller import Controller
from sexton.core.events import StopRequested, Submitted
from sexton.journal.memory import JournalError
from sexton.model.jobs import Context, Final, Outcome
from sexton.model.tasks import inputs
from sexton.protocol.client import Accepted, KeyTaken, Refused, Submit

MAX_LIVE_JOBS = 10_000_000


class _Refusal(Exception):
    pass


def forgotten(job_id: int) -> Final:
    return Final(job_id, "failed", "lost", 0, Outcome(error="it was forgotten, with its result"))


def take(
    controller: Controller,
    owner: int,
    serial: int,
    context: Context,
    submits: list[Submit],
    tell: Callable[[Accepted | Refused], None],
) -> int:
    """Deals with as many of the first submits as are alike in this, and returns their number."""
    cluster = controller.cluster
    if why := _why_closed(controller, owner, submits[0].options.parent):
        tell(Refused(len(submits), why))
        return len(submits)
    count, keys, failed_dependencies = 0, set[str | None](), set[int]()
    try:
        for submit in submits:
            options = submit.options
            if options.key is not None or options.after:
                if cluster.unsaved.finals and not controller.commit():
                    raise _Refusal(controller.stall)
                if options.key in keys or _find(controller, options.key):
                    break
                keys |= {options.key} - {None}
                failed_dependencies |= _not_done(
                    controller, options.after, cluster.last_job + count
                )
            if controller.history.durable:
                controller.blobs.adopt(inputs(submit.task, context, options))
            count += 1
    except (_Refusal, JournalError, OSError) as error:
        if not count:
            tell(Refused(1, str(error)))
            return 1
    if not count:
        found: list[int] = []
        while len(found) < len(submits) and (
            job := _find(controller, submits[len(found)].options.key)
        ):
            found.append(job)
        tell(Accepted(found, tuple(found)))
        return len(found)
    ids = list(range(cluster.last_job + 1, cluster.last_job + 1 + count))
    tell(Accepted(ids))
    private = controller.owner is not None
    controller.apply(
        Submitted(owner, serial, context, submits[:count], private, frozenset(failed_dependencies))
    )
    if controller.closing and private:
        controller.apply(StopRequested("cancel", ids))
    return count


def unlike(controller: Controller, submits: list[Submit], found: list[int]) -> Iterator[KeyTaken]:
    """The jobs that keys found and whose bytes differ. Only a client can tell what that means."""
    for position, (submit, job_id) in enumerate(zip(submits, found, strict=False)):
        with suppress(JournalError):  # reading its result will say so
            if job := controller.cluster.jobs.get(job_id):
                name, task, options = job.name, job.task, job.options
            elif record := controller.history.job(job_id):
                name, task, options = record.name, record.spec.task, record.spec.options
            else:
                continue
            if task != submit.task:
                yield KeyTaken(position, job_id, name, options.name is not None, task)


def _why_closed(controller: Controller, owner: int, parent: int) -> str:
    attempt = controller.cluster.attempts.get(parent)
    if parent and not (attempt and attempt.phase == "running"):
        return "the job that submitted it has ended"
    if not parent and controller.owner not in (None, owner):
        return "the state directory is in use by a private pool, which takes no jobs from others"
    if len(controller.cluster.jobs) >= MAX_LIVE_JOBS:
        return f"the queue is at its limit of {MAX_LIVE_JOBS:,} jobs"
    return controller.journal_error


def _find(controller: Controller, key: str | None) -> int | None:
    if key is None:
        return None
    return controller.cluster.keys.get(key) or controller.history.done_with_key(key)


def _not_done(controller: Controller, after: tuple[int, ...], newest: int) -> set[int]:
    cluster = controller.cluster
    over = {
        each for each in after if each not in cluster.jobs and not cluster.last_job < each <= newest
    }
    outcomes = controller.history.outcomes(over)
    if unknown := over - outcomes.keys():
        raise _Refusal(f"it is to come after job {min(unknown)}, but there is no such job")
    return {each for each, done in outcomes.items() if not done}
