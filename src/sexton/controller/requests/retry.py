"""Runs jobs that have ended again. A final state never changes, so each becomes a new job."""

import os

from msgspec import structs

from sexton.controller.operations import Operation
from sexton.controller.requests import selections, submit
from sexton.controller.requests.context import BadRequest, RequestContext
from sexton.journal.interface import JobRow
from sexton.model.jobs import Context, Options
from sexton.model.records import JobRecord
from sexton.protocol.client import Accepted, Refused, RetryJobs, Selection, Submit


def _with_new_workers(context: Context, salt: int) -> Context:
    """Whoever retries a call may have mended its modules, so new workers import them anew."""
    if context.sources is None:
        return context
    new_id, workers = context.id ^ salt, context.workers ^ salt
    return structs.replace(context, is_retry=True, id=new_id, workers=workers)


def _changed(options: Options, query: RetryJobs) -> Options:
    given = query.options or options
    fields = [name for name in query.changed if name in Options.__struct_fields__]
    changed = structs.replace(options, **{name: getattr(given, name) for name in fields})
    changed.env = tuple(sorted((dict(options.env) | dict(changed.env)).items()))
    return changed


class _Retry:
    def __init__(self, ctx: RequestContext) -> None:
        self._ctx = ctx
        self._owner = int.from_bytes(os.urandom(7))
        self.new: set[int] = set()
        self.groups: set[str | None] = set()  # of those

    def run_again(self, row: JobRow, query: RetryJobs | None) -> int:
        ctx, record = self._ctx, self._ctx.journal.job(row.id)
        assert record and row.final
        if record.spec.options.actor:
            raise self._refused(row, "it is a call of an actor, whose state has moved on")
        old = _changed(record.spec.options, query) if query else record.spec.options
        # A job that began has seen them all end. Of one that did not, nobody can tell now.
        unknown = [each for each in (*old.after, *old.after_any) if self._is_done(each) is None]
        gone = [each for each in old.after_groups if not ctx.group(each.group)]
        if not row.final.attempts and (unknown or gone):
            what = f"job {min(unknown)}" if unknown else f"group {gone[0].group}"
            raise self._refused(row, f"it is to come after {what}, which was forgotten")
        options = structs.replace(
            old,
            after=tuple(sorted(set(old.after).difference(unknown))),
            after_any=tuple(sorted(set(old.after_any).difference(unknown))),
            after_groups=tuple(each for each in old.after_groups if each not in gone),
            parent=0,
            planned=0,
            key=None if row.final.state == "done" else old.key,
        )
        for limit in {"max_running", "max_fails"}.difference(query.changed if query else ()):
            setattr(options, limit, 0)  # its group may have been given another since
        name = options.name if query and "name" in query.changed else None
        again = [Submit(record.spec.task, options, name or record.name, params=row.params)]
        context = _with_new_workers(record.context, self._owner)
        results: list[Accepted | Refused] = []
        submit.take(ctx, self._owner, 0, context, again, results.append, retried=row)
        if isinstance(results[0], Refused):
            raise self._refused(row, results[0].why)
        self.new.add(results[0].jobs[0])
        self.groups.add(row.group)
        return results[0].jobs[0]

    def _refused(self, row: JobRow, why: str) -> BadRequest:
        before = f" ({len(self.new):,} before it were)" if self.new else ""
        return BadRequest(f"job {row.id} was not retried{before}: {why}")

    def _is_done(self, job_id: int) -> bool | None:
        """Or may yet be. None if it was forgotten."""
        ctx = self._ctx
        if ctx.cluster.unsaved.finals and not ctx.controller.commit():
            raise BadRequest(ctx.controller.commit_error)
        latest = selections.latest(ctx, job_id)
        return ctx.cluster.is_live(latest) or ctx.journal.are_done([latest]).get(latest)

    def frees(self, record: JobRecord) -> bool:
        """Whether it failed for want of jobs that have now been retried, and of no others."""
        ctx, options = self._ctx, record.spec.options
        gates = [each for each in options.after_groups if each.must_be_done]
        is_touched = any(each.group in self.groups for each in gates)
        if not (
            is_touched or self.new.intersection(selections.retried(ctx, options.after).values())
        ):
            return False
        if not all(map(self._is_done, options.after)):
            return False
        groups = [(ctx.group(each.group), each.size) for each in gates]
        return all(group and not submit.count_not_done(ctx, group, size) for group, size in groups)


def retry(ctx: RequestContext, query: RetryJobs) -> Operation:
    """Returns the new ids of the `jobs` that were selected, and of their `dependants`.

    A single id whose retry is live already gets that job.
    """
    selection, journal, retrying = query.selection, ctx.journal, _Retry(ctx)
    journal.check_keeps_jobs()
    selections.check(ctx, selection)
    named = [first for first, last in selection.ranges or () if first == last]
    for job_id in filter(ctx.cluster.is_live, named):
        state = ctx.job(selections.one(ctx, job_id))["state"]
        raise BadRequest(f"job {job_id} is {state}; retry takes only jobs that have ended")
    under_way = {selections.latest(ctx, each) for each in named if not selection.states}
    jobs, dependants, first_origin = [], [], 0
    for page in selections.pages(ctx, structs.replace(selection, by_input=True), skip_alike=True):
        for row in page:
            if row.final:
                jobs.append(retrying.run_again(row, query))
                first_origin = first_origin or row.origin or row.id
            elif row.id in under_way:
                jobs.append(row.id)
        yield True
    # An input comes only after earlier ones, so one pass in their order finds whole chains.
    failed = Selection(states=["failed"], by_input=True)
    for page in selections.pages(ctx, failed, first_origin) if first_origin else ():
        for row in page:
            is_blocked = row.final and row.final.reason == "dependency"
            if is_blocked and (record := journal.job(row.id)) and retrying.frees(record):
                dependants.append(retrying.run_again(row, None))
        yield True
    return {"jobs": jobs, "dependants": dependants}
