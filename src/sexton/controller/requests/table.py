"""The rows from which the web page and the report make their tables, and which of them changed."""

from sexton.controller import views
from sexton.controller.operations import Operation
from sexton.controller.requests import jobs, selections
from sexton.controller.requests.context import ReadContext, RequestContext
from sexton.journal.interface import JobRow
from sexton.model.groups import merged
from sexton.model.jobs import UNIT
from sexton.protocol import client as cp
from sexton.store.transfer import read_values, start_of_last

_TAIL_BYTES = 2000
_ROWS_A_STEP = 100
_MAX_EVENTS = 10_000


def list_rows(ctx: ReadContext, query: cp.ListRows) -> Operation:
    """`rows` is empty only at the end."""
    selection = query.selection
    for page in selections.pages(ctx, selection, query.after):
        if not page:
            yield True
            continue
        page = jobs.fitting(page)
        # A live job may end between two steps, but one that has ended stays as it is.
        live = {row.id: _row(ctx, row) for row in page if not row.final}
        rows = []
        for count, row in enumerate(page):
            if not count % _ROWS_A_STEP:
                yield True
            rows.append(live.get(row.id) or _row(ctx, row))
        return {"rows": rows, "next": (selection.by_input and page[-1].origin) or page[-1].id}
    return {"rows": [], "next": query.after}


def _row(ctx: ReadContext, row: JobRow) -> views.View:
    view = ctx.job(row) | {"origin": row.origin or row.id}
    final = row.final
    if not (final and final.attempts):
        return view
    if record := ctx.journal.job(row.id):
        options = record.spec.options
        view["asked_cpus"] = options.cpus * options.nodes / UNIT
        view["asked_memory"] = options.memory or None
        view["timeout"] = options.timeout_s
    if final.reason == "exception":
        view["tail"] = final.outcome.error[-_TAIL_BYTES:]
    elif final.state == "failed":
        values = final.outcome.output("stderr")
        tail = read_values(ctx.blobs, values, start_of_last(values, _TAIL_BYTES))
        view["tail"] = tail.decode(errors="backslashreplace")
    return view


def list_changed(ctx: ReadContext, query: cp.ListChanged) -> views.View:
    """The spans of `jobs` that have events `upto` that one, and the `counts` as of the `last`.

    `began` tells one journal from another, and `revision` changes when jobs are forgotten.
    """
    last = ctx.journal.last_event
    after = last if query.after is None else query.after
    upto = min(last, after + _MAX_EVENTS)
    if query.group is None:
        counts = views.totals(ctx.cluster, ctx.journal)["jobs"]
    else:
        counts = views.group(ctx.cluster, selections.find_group(ctx, query.group))["jobs"]
    spans = merged((each, each) for each in ctx.journal.jobs_with_events(after, upto))
    revision = ctx.revision if isinstance(ctx, RequestContext) else None
    history = {"began": ctx.journal.began(), "revision": revision}
    return {"jobs": spans, "upto": upto, "last": last, "counts": counts, **history}
