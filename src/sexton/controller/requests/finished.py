"""What can be done with finished jobs: run them again, or forget them."""

import os

from msgspec import structs

from sexton.controller.operations import Operation
from sexton.controller.requests import selections, submit
from sexton.controller.requests.context import BadRequest, RequestContext
from sexton.core.events import EventLogged
from sexton.journal.interface import Journal
from sexton.model.jobs import Context
from sexton.model.records import EventRecord
from sexton.protocol.client import Accepted, ForgetJobs, Refused, RetryJobs, Selection, Submit


def _check(ctx: RequestContext, selection: Selection, command: str) -> None:
    ctx.journal.check_keeps_jobs()
    selections.check(ctx, selection)
    for first, last in selection.ranges or ():
        if first == last and (job := ctx.cluster.jobs.get(first)):
            raise BadRequest(
                f"job {first} is {job.state}; {command} takes only jobs that have ended"
            )


def _latest(journal: Journal, ids: tuple[int, ...], recent: dict[int, int]) -> tuple[int, ...]:
    """Replaces each job that was retried by its last retry."""
    while True:
        newer = journal.retried(ids) | {each: recent[each] for each in ids if each in recent}
        latest = tuple(dict.fromkeys(max(each, newer.get(each, each)) for each in ids))
        if latest == ids:
            return ids
        ids = latest


def _not_retried(job_id: int, earlier: int, why: str) -> BadRequest:
    before = f" ({earlier:,} before it were)" if earlier else ""
    return BadRequest(f"job {job_id} was not retried{before}: {why}")


def _with_new_workers(context: Context, salt: int) -> Context:
    """Whoever retries a call may have mended its modules, so new workers import them anew."""
    if context.sources is None:
        return context
    new_id, workers = context.id ^ salt, context.workers ^ salt
    return structs.replace(context, is_retry=True, id=new_id, workers=workers)


def retry(ctx: RequestContext, query: RetryJobs) -> Operation:
    """A final state never changes, so each runs again as a new job. Returns the pairs of ids.

    Of a whole state, such as `failed`, only those are taken that were not retried before.
    """
    selection, journal = query.selection, ctx.journal
    _check(ctx, selection, "retry")
    owner = int.from_bytes(os.urandom(7))
    pairs: list[tuple[int, int]] = []
    for page in selections.pages(ctx, selection):
        passed = {} if selection.ranges else journal.retried([row.id for row in page])
        recent: dict[int, int] = {}
        for row in page:
            record = journal.job(row.id) if row.final and row.id not in passed else None
            if record is None or row.final is None:
                continue
            options = record.spec.options
            after = _latest(journal, options.after, recent)
            known = ctx.cluster.jobs.keys() & after | {*journal.are_done(after)}
            # A job that began has seen them all done. Of one that did not, nobody can tell now.
            if not row.final.attempts and (unknown := set(after) - known):
                why = f"it is to come after job {min(unknown)}, which was forgotten"
                raise _not_retried(row.id, len(pairs) + len(recent), why)
            options = structs.replace(
                options,
                after=tuple(each for each in after if each in known),
                parent=0,
                key=None if row.final.state == "done" else options.key,
            )
            results: list[Accepted | Refused] = []
            again = [Submit(record.spec.task, options, record.name)]
            context = _with_new_workers(record.context, owner)
            submit.take(ctx, owner, 0, context, again, results.append)
            if isinstance(results[0], Refused):
                raise _not_retried(row.id, len(pairs) + len(recent), results[0].why)
            recent[row.id] = results[0].jobs[0]
            ctx.apply(EventLogged(EventRecord("retry", row.id, None, None, {"as": recent[row.id]})))
        pairs += recent.items()
        yield True
    return pairs


def forget(ctx: RequestContext, query: ForgetJobs) -> Operation:
    """A job whose grant is still held stays, for the ledger's sake."""
    cluster, journal = ctx.cluster, ctx.journal
    _check(ctx, query.selection, "forget")
    forgotten = kept = 0
    for page in selections.pages(ctx, query.selection):
        held = {each.job_id for each in cluster.attempts.values()}
        finals = [row.final for row in page if row.final and row.id not in held]
        if finals:
            journal.forget(finals)
        forgotten += len(finals)
        kept += len(page) - len(finals)
        yield True

    def is_needed(name: str) -> bool:
        stem = name.partition(".")[0]
        return (stem.isdigit() and int(stem) in cluster.attempts) or journal.has_file(name)

    for _ in ctx.controller.store.remove_unneeded(is_needed):
        yield True
    for _ in journal.shrink():
        yield True
    journal.renew_reserve()
    return {"forgotten": forgotten, "kept": kept}
