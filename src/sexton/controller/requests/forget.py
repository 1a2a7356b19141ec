"""Removes jobs that have ended from the journal, and the values that only they needed."""

import os
import time

from sexton.controller.operations import Operation
from sexton.controller.requests import selections
from sexton.controller.requests.context import BadRequest, RequestContext
from sexton.journal.interface import JobRow
from sexton.model.groups import GroupRecord
from sexton.model.records import GroupChanges
from sexton.protocol.client import ForgetJobs
from sexton.wire import value_files


def forget(ctx: RequestContext, query: ForgetJobs) -> Operation:
    """A job stays while its grant is held, or while a live job has it among its arguments."""
    cluster, journal, selection = ctx.cluster, ctx.journal, query.selection
    journal.check_keeps_jobs()
    selections.check(ctx, selection)
    for first, last in selection.ranges or ():
        if first == last and cluster.is_live(first):
            state = ctx.job(selections.one(ctx, first))["state"]
            raise BadRequest(f"job {first} is {state}; forget takes only jobs that have ended")
    before = None if query.older_than_s is None else time.time() - query.older_than_s
    forgotten = kept = 0
    for page in selections.pages(ctx, selection):
        if before is not None:
            page = [row for row in page if _ended_at(ctx, row) <= before]
        held = {each.job_id for each in cluster.attempts.values()}.union(cluster.argument_jobs)
        rows = {row.id: row for row in page if row.final and row.id not in held}
        kept += len(page) - len(rows)
        for row in [row for row in rows.values() if row.origin and not row.retried_as]:
            rows |= {old.id: old for old in journal.replaced_by(row) if old.id not in held}
        if rows:
            _remove(ctx, list(rows.values()))
        forgotten += len(rows)
        yield True

    clients = ctx.controller.outbox.clients

    def is_needed(name: str) -> bool:
        if name.endswith(value_files.REUSED) and value_files.remote_owner(name) in clients:
            return True  # for its next jobs, as it sends such a file only once
        stem = name.partition(".")[0]
        return (stem.isdigit() and int(stem) in cluster.attempts) or journal.has_file(name)

    for _ in ctx.controller.store.remove_unneeded(is_needed):
        yield True
    for _ in journal.shrink():
        yield True
    journal.renew_reserve()
    return {"forgotten": forgotten, "kept": kept}


def _ended_at(ctx: RequestContext, row: JobRow) -> float:
    return ctx.journal.event_times(row.id).get(row.final.state, 0) if row.final else time.time()


def _remove(ctx: RequestContext, rows: list[JobRow]) -> None:
    """The counts of their groups change in the same transaction."""
    groups, records = ctx.cluster.groups, dict[str, GroupRecord]()
    for row in rows:
        if not (row.group and row.final) or row.retried_as:
            continue
        if record := records.get(row.group) or ctx.group(row.group):
            records[row.group] = record
            record.ended[row.final.state] -= 1
    ctx.revision = os.urandom(8)
    ctx.journal.forget(rows, GroupChanges([(r, r.name in groups) for r in records.values()], []))
    for row in rows:
        ctx.controller.store.fetched.remove(row.id)
    for name in records.keys() & groups.keys():
        groups[name].counts |= records[name].ended
