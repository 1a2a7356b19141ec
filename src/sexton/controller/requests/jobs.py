"""Answers what clients ask about jobs, and stops and signals them."""

from collections.abc import Generator
from itertools import chain

from msgspec import structs

from sexton.controller import views
from sexton.controller.lifecycle import stop_jobs
from sexton.controller.operations import AgentRpc, Operation
from sexton.controller.requests import selections
from sexton.controller.requests.context import BadRequest, ReadContext, RequestContext
from sexton.core import events
from sexton.journal.interface import JobRow
from sexton.model import results
from sexton.model.groups import decode_params
from sexton.model.jobs import Outcome
from sexton.protocol import agent as ap
from sexton.protocol import client as cp
from sexton.store.transfer import read_values, start_of_last

_OUTPUT_TIMEOUT_S = 10.0
_PROCESSES_TIMEOUT_S = 5.0
_MAX_RANKS = 16
_PAGE_BYTES = 2 << 20  # of params and results
MAX_COLUMNS = 10_000


def list_jobs(ctx: ReadContext, query: cp.ListJobs) -> Operation:
    """`jobs` is empty only at the end."""
    selection = query.selection
    if not query.after:
        selections.check(ctx, selection)
    for page in selections.pages(ctx, selection, query.after):
        if page:
            rows = fitting(page)
            last = (selection.by_input and rows[-1].origin) or rows[-1].id
            view = ctx.job_in_full if query.in_full else ctx.job
            return {"jobs": list(map(view, rows)), "next": last}
        yield True
    return {"jobs": [], "next": query.after}


def fitting(page: list[JobRow]) -> list[JobRow]:
    size = 0
    for count, row in enumerate(page, 1):
        size += len(row.params) + (len(row.final.outcome.results) if row.final else 0)
        if size > _PAGE_BYTES:
            return page[:count]
    return page


def list_columns(ctx: ReadContext, query: cp.ListColumns) -> Operation:
    """In the order in which they first appear."""
    selections.check(ctx, query.selection)
    params: dict[str, object] = {}
    found: dict[str, object] = {}
    for page in selections.pages(ctx, query.selection, skip_alike=True):
        for row in page:
            params |= decode_params(row.params)
            if row.final and row.final.outcome.results:
                found |= dict.fromkeys(results.read(row.final.outcome)[0])
        if len(params) + len(found) > MAX_COLUMNS:
            raise BadRequest(f"these jobs have over {MAX_COLUMNS:,} names of params and results")
        yield True
    return {"params": list(params), "results": list(found)}


def list_fetched(ctx: RequestContext, query: cp.ListFetched) -> Operation:
    """`fetched` is empty only at the end."""
    selection, kept = query.selection, ctx.controller.store.fetched.by_job
    for page in selections.pages(ctx, selection, query.after, skip_alike=True) if kept else ():
        if found := [each for row in page if row.final for each in kept.get(row.id, ())]:
            last = (selection.by_input and page[-1].origin) or page[-1].id
            return {"fetched": found, "next": last}
        yield True
    return {"fetched": [], "next": query.after}


def show(ctx: ReadContext, query: cp.ShowJob) -> views.View:
    return ctx.job_in_full(selections.one(ctx, query.job))


def wait(ctx: ReadContext, query: cp.AwaitJobs) -> Operation:
    """By input, it also waits for the retries that are made meanwhile."""
    selection, last = query.selection, ctx.cluster.last_job
    selections.check(ctx, selection)
    live = selections.live(ctx, selection)
    answer = {"live": live.spans(), "last": last, "stuck": []}
    if not isinstance(ctx, RequestContext):
        if query.stop_mode or any(live):
            raise BadRequest(ctx.no_service)
        return answer
    if query.stop_mode:
        if live.unmade:
            ctx.apply(events.StopRequested(query.stop_mode, [], live.unmade))
        yield from stop_jobs(ctx.controller, query.stop_mode, live.ids[:], live.calls)
        yield True
    again = structs.replace(selection, ranges=selection.ranges or [(1, last)])
    while any(live):
        if stuck := (yield from _until_ended(ctx, live, query.patient)):
            return answer | {"stuck": stuck}
        if not selection.by_input:
            break
        live = selections.live(ctx, again)
    return answer


def _until_ended(
    ctx: RequestContext, live: selections.LiveJobs, is_patient: bool
) -> Generator[bool, None, list[int]]:
    """Returns early, with their ids, if only stuck jobs are left."""
    cluster, ids = ctx.cluster, live.ids
    spans = [range(first, last + 1) for first, last in (*live.unmade, *live.calls)]
    for job_id in chain(ids, *spans):
        while cluster.is_live(job_id):
            if cluster.counts["stuck"] and not is_patient:
                left = filter(cluster.is_live, chain(ids, *spans))
                if all(n in cluster.jobs and cluster.jobs[n].state == "stuck" for n in left):
                    return list(filter(cluster.is_live, chain(ids, *spans)))
            yield False
    return []


def signal(ctx: RequestContext, query: cp.SignalJobs) -> list[int]:
    cluster = ctx.cluster
    selections.check(ctx, query.selection)
    signalled = []
    for job_id in selections.live(ctx, query.selection).ids:
        ranks = cluster.ranks(cluster.jobs[job_id])
        if any(each.began and each.lane.node.presence == "connected" for each in ranks):
            ctx.apply(events.SignalRequested(job_id, query.signal))
            signalled.append(job_id)
    return signalled


def list_events(ctx: ReadContext, query: cp.ListEvents) -> Operation:
    job, cluster = query.job, ctx.cluster
    if job is not None and not query.after:
        selections.one(ctx, job)
    while not (found := ctx.journal.events(job, query.after)) and query.wait:
        held = (each.job_id for each in cluster.attempts.values())
        if job is not None and not cluster.is_live(job) and job not in held:
            break
        if not isinstance(ctx, RequestContext):
            raise BadRequest(ctx.no_service)
        yield False
    return [views.event(*each) for each in found]


def _stored_output(ctx: ReadContext, row: JobRow, number: int, attempts: int) -> Outcome | None:
    """None if that attempt has not ended."""
    if row.final and number == attempts:
        return row.final.outcome
    stored = ctx.journal.earlier_output(row.id, number)
    if stored is None and number < attempts:
        raise BadRequest(f"the output of attempt {number} of job {row.id} was not kept")
    return stored


def read_output(ctx: ReadContext, query: cp.ReadOutput) -> Operation:
    """A job that runs again begins its output anew."""
    cluster = ctx.cluster
    while True:
        row, job = selections.one(ctx, query.job), cluster.jobs.get(query.job)
        attempts = row.final.attempts if row.final else job.attempts if job else 0
        if query.only_that and not 0 < query.attempt <= attempts:
            raise BadRequest(f"job {row.id} has no attempt {query.attempt}; it has had {attempts}")
        number = query.attempt if query.only_that else attempts
        offset = query.offset if number == query.attempt else 0
        answer = {"attempt": number, "offset": offset, "final": False, "data": b""}
        if outcome := _stored_output(ctx, row, number, attempts):
            values = outcome.output(query.stream)
            offset = max(offset, query.last and start_of_last(values, query.last))
            data, is_final = read_values(ctx.blobs, values, offset), row.final or query.only_that
            return answer | {"offset": offset, "final": bool(is_final), "data": data}
        running = cluster.attempts.get((job and job.attempt) or 0)
        if not (running and running.began and isinstance(ctx, RequestContext)):
            return answer
        if not (agent := ctx.agents.get(running.lane.node.name)):
            return answer
        rpc = AgentRpc(ctx.operations, ap.OutputTail)
        rpc.ask(agent, ap.TailOutput(rpc.id, running.id, query.stream, offset, query.last))
        tail = (yield from rpc.answers(_OUTPUT_TIMEOUT_S)).get(agent.name)
        if job and job.id in cluster.jobs and job.attempt == running.id:
            return answer | ({"offset": offset + tail.skipped, "data": tail.data} if tail else {})


def list_processes(ctx: RequestContext, query: cp.ListProcesses) -> Operation:
    """For each of the job's first nodes that answers in time."""
    job = ctx.cluster.jobs.get(selections.one(ctx, query.job).id)
    rpc = AgentRpc(ctx.operations, ap.ProcessList)
    for rank in ctx.cluster.ranks(job)[:_MAX_RANKS] if job else ():
        if rank.began and (agent := ctx.agents.get(rank.lane.node.name)):
            rpc.ask(agent, ap.QueryProcesses(rpc.id, rank.id))
    answers = yield from rpc.answers(_PROCESSES_TIMEOUT_S)
    return [
        {"node": name, "count": found.count, "processes": list(map(structs.asdict, found.members))}
        for name, found in answers.items()
    ]
