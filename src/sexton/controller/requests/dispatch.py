"""Finds the function that answers each query. One that takes long, or waits, is an `Operation`."""

from collections.abc import Callable
from contextlib import suppress
from types import GeneratorType
from typing import Any

import msgspec

from sexton.controller.operations import Operation
from sexton.controller.requests import (
    forget,
    groups,
    jobs,
    nodes,
    overview,
    pilots,
    retry,
    selections,
    table,
)
from sexton.controller.requests.context import BadRequest, ReadContext, RequestContext
from sexton.core import explain, shared
from sexton.core.events import PilotStopRequested, StopRequested
from sexton.journal.interface import JournalError
from sexton.model import resources
from sexton.protocol import client as cp
from sexton.wire.frames import MAX_FRAME


def _ensure_agent(ctx: RequestContext, query: cp.EnsureAgent) -> Operation:
    """None if the service is going down."""
    if not ctx.lifecycle.closing:
        yield from ctx.lifecycle.ensure_agent(query.setup)
    return None if ctx.lifecycle.closing else ctx.status()


def _explain(ctx: RequestContext, query: cp.Explain) -> str | None:
    cluster = ctx.cluster
    need = resources.need_of(
        query.options, query.python, shared=cluster.shared, brings_python=False
    )
    if cluster.live_pilots and ctx.lifecycle.owner is not None:
        return shared.why_never(cluster, need)  # a private pool refuses the job, but this may grow
    return explain.why_never(cluster, need) and explain.why_unschedulable(cluster, need)


def _audit(ctx: RequestContext, query: cp.Audit) -> Operation:
    from sexton.controller.requests import audit

    return audit.run(ctx, fix=query.fix)


# These need no controller.
_READS: dict[type, Callable[[ReadContext, Any], Any]] = {
    cp.Status: lambda ctx, _: ctx.status(),
    cp.ListJobs: jobs.list_jobs,
    cp.ListColumns: jobs.list_columns,
    cp.ListRows: table.list_rows,
    cp.ListChanged: table.list_changed,
    cp.ListGroups: groups.list_groups,
    cp.ShowJob: jobs.show,
    cp.AwaitJobs: jobs.wait,
    cp.ListEvents: jobs.list_events,
    cp.ReadOutput: jobs.read_output,
    cp.Overview: overview.overview,
    cp.ListTimelineEvents: overview.timeline,
    cp.ListNodes: nodes.list_nodes,
    cp.ListWorkers: nodes.list_workers,
    cp.ListHousekeeping: nodes.list_housekeeping,
    cp.ListPilots: pilots.list_pilots,
    cp.ReadPilotLog: pilots.read_log,
}
_OTHERS: dict[type, Callable[[RequestContext, Any], Any]] = {
    cp.EnsureAgent: _ensure_agent,
    cp.Down: lambda ctx, query: ctx.lifecycle.close_within(query.timeout_s),
    cp.Explain: _explain,
    cp.Audit: _audit,
    cp.SignalJobs: jobs.signal,
    cp.ListProcesses: jobs.list_processes,
    cp.ListFetched: jobs.list_fetched,
    cp.RetryJobs: retry.retry,
    cp.ForgetJobs: forget.forget,
    cp.Drain: nodes.drain,
    cp.Resize: nodes.resize,
    cp.KillHousekeeping: nodes.kill_housekeeping,
    cp.AddPilot: pilots.add,
    cp.AwaitPilots: pilots.stop,
    cp.Yield: lambda ctx, _: None,  # only a job has a reader
    cp.AwaitCpus: lambda ctx, _: None,  # only a job has any to wait for
}


def _call(ctx: ReadContext, query: cp.Query) -> Any:
    if read := _READS.get(type(query)):
        return read(ctx, query)
    if not isinstance(ctx, RequestContext):
        raise BadRequest(ctx.no_service)
    return _OTHERS[type(query)](ctx, query)


def may_be_dropped(query: cp.Query) -> bool:
    """When its client leaves."""
    stops = isinstance(query, cp.AwaitJobs) and query.stop_mode
    return not (stops or isinstance(query, cp.ForgetJobs | cp.RetryJobs | cp.Audit))


def answer(ctx: ReadContext, request: cp.Request) -> Operation:
    try:
        value = _call(ctx, request.query)
        if isinstance(value, GeneratorType):
            value = yield from value
    except (BadRequest, JournalError) as error:
        return cp.Response(request.id, None, str(error))
    is_page = isinstance(request.query, cp.ListJobs) and request.query.in_full
    if (is_page or isinstance(value, list)) and len(
        msgspec.msgpack.encode(value)
    ) > MAX_FRAME - 100:
        return cp.Response(request.id, None, "the answer is too large to send; ask for less")
    return cp.Response(request.id, value)


def answer_without_journal(ctx: RequestContext, request: cp.Request) -> cp.Response:
    """While no commit succeeds."""
    query, error = request.query, ctx.controller.commit_error
    if isinstance(query, cp.Status | cp.Down | cp.Explain | cp.Overview):
        return cp.Response(request.id, _call(ctx, query))
    if isinstance(query, cp.AwaitPilots):
        ids = query.pilots or list(ctx.cluster.live_pilots)
        ctx.apply(PilotStopRequested(query.stop_mode, ids))
    if isinstance(query, cp.AwaitJobs) and query.stop_mode:
        with suppress(JournalError):
            ctx.apply(StopRequested(query.stop_mode, *selections.live(ctx, query.selection)))
        error = f"the {query.stop_mode} was sent, but is not recorded yet: {error}"
    return cp.Response(request.id, None, error)
