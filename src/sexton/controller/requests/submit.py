"""Decides of each submit whether it is a new job, a job that exists, or refused."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from msgspec import structs

from sexton.controller.requests.context import RequestContext
from sexton.core.events import StopRequested, Submitted
from sexton.journal.interface import JournalError
from sexton.model.jobs import Context, Final, Outcome
from sexton.protocol.client import Accepted, KeyTaken, Refused, Submit

MAX_LIVE_JOBS = 10_000_000


class _Refusal(Exception):
    pass


def forgotten(job_id: int) -> Final:
    return Final(job_id, "failed", "lost", 0, Outcome(error="it was forgotten, with its result"))


def take(
    ctx: RequestContext,
    owner: int,
    serial: int,
    context: Context,
    submits: list[Submit],
    reply: Callable[[Accepted | Refused], None],
    earlier: Sequence[int] = (),
) -> int:
    """Deals with as many of the first submits as are alike in this, and returns their number.

    `earlier` has the ids of the owner's submits just before these, and 0 for each that was refused.
    """
    cluster, keep_inputs = ctx.cluster, ctx.controller.store.keep_inputs
    if why := _why_closed(ctx, owner, submits[0].options.parent):
        reply(Refused(len(submits), why))
        return len(submits)
    count, keys, not_done = 0, set[str | None](), set[int]()
    try:
        for submit in submits:
            if submit.after_submits:
                _name_by_ids(submit, earlier, cluster.last_job, count)
            options = submit.options
            if options.key is not None or options.after:
                if cluster.unsaved.finals and not ctx.controller.commit():
                    raise _Refusal(ctx.controller.commit_error)
                if options.key in keys or _find(ctx, options.key):
                    break
                keys |= {options.key} - {None}
                not_done |= _not_done(ctx, options.after, cluster.last_job + count)
            keep_inputs(submit.task, context, options)
            count += 1
    except (_Refusal, JournalError, OSError) as error:
        if not count:
            reply(Refused(1, str(error)))
            return 1
    if not count:
        found: list[int] = []
        while len(found) < len(submits) and (job := _find(ctx, submits[len(found)].options.key)):
            found.append(job)
        reply(Accepted(found, tuple(found)))
        return len(found)
    ids = list(range(cluster.last_job + 1, cluster.last_job + 1 + count))
    reply(Accepted(ids))
    private = ctx.lifecycle.owner is not None
    ctx.apply(Submitted(owner, serial, context, submits[:count], private, frozenset(not_done)))
    if ctx.lifecycle.closing and private:
        ctx.apply(StopRequested("cancel", ids))
    return count


def _name_by_ids(submit: Submit, earlier: Sequence[int], last_job: int, count: int) -> None:
    """The `count` submits between `earlier` and this one get the ids that follow `last_job`."""
    ids = set(submit.options.after)
    for back in submit.after_submits:
        if not 0 < back <= count + len(earlier):
            raise _Refusal("it is to come after a submit that the controller has not seen")
        ids.add(last_job + count + 1 - back if back <= count else earlier[count - back])
    submit.options = structs.replace(submit.options, after=tuple(sorted(ids)))
    submit.after_submits = ()


def differing(ctx: RequestContext, submits: list[Submit], found: list[int]) -> Iterator[KeyTaken]:
    """The jobs that keys found and whose bytes differ. Only a client can reply what that means."""
    for position, (submit, job_id) in enumerate(zip(submits, found, strict=False)):
        with suppress(JournalError):  # reading its result will say so
            if job := ctx.cluster.jobs.get(job_id):
                name, task, options = job.name, job.task, job.options
            elif record := ctx.journal.job(job_id):
                name, task, options = record.name, record.spec.task, record.spec.options
            else:
                continue
            if task != submit.task:
                yield KeyTaken(position, job_id, name, options.name is not None, task)


def _why_closed(ctx: RequestContext, owner: int, parent: int) -> str:
    attempt = ctx.cluster.attempts.get(parent)
    if parent and not (attempt and attempt.phase == "running"):
        return "the job that submitted it has ended"
    if not parent and ctx.lifecycle.owner not in (None, owner):
        return "the state directory is in use by a private pool, which takes no jobs from others"
    if len(ctx.cluster.jobs) >= MAX_LIVE_JOBS:
        return f"the queue is at its limit of {MAX_LIVE_JOBS:,} jobs"
    return ctx.journal_error


def _find(ctx: RequestContext, key: str | None) -> int | None:
    if key is None:
        return None
    return ctx.cluster.keys.get(key) or ctx.journal.done_with_key(key)


def _not_done(ctx: RequestContext, after: tuple[int, ...], newest: int) -> set[int]:
    cluster = ctx.cluster
    over = {n for n in after if n not in cluster.jobs and not cluster.last_job < n <= newest}
    if not over:
        return over
    if 0 in over:
        raise _Refusal("it is to come after a job that was refused")
    outcomes = ctx.journal.are_done(over)
    if unknown := over - outcomes.keys():
        raise _Refusal(f"it is to come after job {min(unknown)}, but there is no such job")
    return {each for each, done in outcomes.items() if not done}
