"""Answers what clients ask about jobs, and stops and signals them."""

from msgspec import structs

from sexton.controller import views
from sexton.controller.lifecycle import stop_jobs
from sexton.controller.operations import AgentRpc, Operation
from sexton.controller.requests import selections
from sexton.controller.requests.context import ReadContext, RequestContext
from sexton.core import events
from sexton.protocol import agent as ap
from sexton.protocol import client as cp
from sexton.store.transfer import read_values

_OUTPUT_TIMEOUT_S = 10.0
_PROCESSES_TIMEOUT_S = 5.0
_MAX_RANKS = 16


def list_jobs(ctx: ReadContext, query: cp.ListJobs) -> Operation:
    if not query.after:
        selections.check(ctx, query.selection)
    for page in selections.pages(ctx, query.selection, query.after):
        if page:
            if query.in_full:
                return list(map(ctx.job_in_full, page))
            return [views.job(ctx.cluster, row) for row in page]
        yield True
    return []


def show(ctx: RequestContext, query: cp.ShowJob) -> views.View:
    return ctx.job_in_full(selections.one(ctx, query.job))


def wait(ctx: RequestContext, query: cp.AwaitJobs) -> Operation:
    cluster = ctx.cluster
    selections.check(ctx, query.selection)
    ids = selections.live(ctx, query.selection)
    answer = {"live": selections.as_ranges(ids), "last": cluster.last_job}
    if query.stop_mode:
        yield from stop_jobs(ctx.controller, query.stop_mode, ids[:])
        yield True
    while True:
        while ids and ids[-1] not in cluster.jobs:
            ids.pop()
        if ids and not query.patient and cluster.counts["stuck"]:
            ids = [each for each in ids if each in cluster.jobs]
            if all(cluster.jobs[each].state == "stuck" for each in ids):
                return answer | {"stuck": ids}
        if not ids:
            return answer | {"stuck": []}
        yield False


def signal(ctx: RequestContext, query: cp.SignalJobs) -> list[int]:
    cluster = ctx.cluster
    selections.check(ctx, query.selection)
    signalled = []
    for job_id in selections.live(ctx, query.selection):
        ranks = cluster.ranks(cluster.jobs[job_id])
        if any(each.began and each.lane.node.presence == "connected" for each in ranks):
            ctx.apply(events.SignalRequested(job_id, query.signal))
            signalled.append(job_id)
    return signalled


def list_events(ctx: RequestContext, query: cp.ListEvents) -> Operation:
    job, cluster = query.job, ctx.cluster
    if job is not None and not query.after:
        selections.one(ctx, job)
    while not (found := ctx.journal.events(job, query.after)) and query.wait:
        held = (each.job_id for each in cluster.attempts.values())
        if job is not None and job not in cluster.jobs and job not in held:
            break
        yield False
    return [views.event(*each) for each in found]


def read_output(ctx: RequestContext, query: cp.ReadOutput) -> Operation:
    """A job that runs again begins its output anew."""
    cluster = ctx.cluster
    while True:
        row = selections.one(ctx, query.job)
        attempt = row.final.attempts if row.final else cluster.jobs[row.id].attempts
        offset = query.offset if attempt == query.attempt else 0
        answer = {"attempt": attempt, "offset": offset, "final": bool(row.final), "data": b""}
        if row.final:
            values = row.final.outcome.output(query.stream)
            return answer | {"data": read_values(ctx.controller.store.directory, values, offset)}
        job = cluster.jobs[row.id]
        running = cluster.attempts.get(job.attempt or 0)
        agent = running and running.began and ctx.agents.get(running.lane.node.name)
        if not running or not agent:
            return answer
        rpc = AgentRpc(ctx.operations, ap.OutputTail)
        rpc.ask(agent, ap.TailOutput(rpc.id, running.id, query.stream, offset))
        tail = (yield from rpc.answers(_OUTPUT_TIMEOUT_S)).get(agent.name)
        if job.id in cluster.jobs:
            return answer | {"data": tail.data if tail else b""}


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
