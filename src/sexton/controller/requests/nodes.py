"""Answers what clients ask about nodes: their size, drains, workers and housekeeping."""

import time

from sexton.controller import views
from sexton.controller.operations import AgentRpc, Operation
from sexton.controller.requests import selections
from sexton.controller.requests.context import BadRequest, ReadContext, RequestContext
from sexton.core import events
from sexton.core.state import Attempt
from sexton.protocol import agent as ap
from sexton.protocol import client as cp

_ANSWER_TIMEOUT_S = 5.0
_NODES_PER_STEP = 1000


def list_nodes(ctx: ReadContext, _: cp.ListNodes) -> Operation:
    cluster, listed = ctx.cluster, list[views.View]()
    names = sorted(cluster.nodes)
    for at in range(0, len(names), _NODES_PER_STEP):
        if at:
            yield True
        some = filter(None, map(cluster.nodes.get, names[at : at + _NODES_PER_STEP]))
        listed += (views.node(cluster, node) for node in some)
    return listed


def _check_node(ctx: RequestContext, name: str) -> None:
    if name not in ctx.cluster.nodes:
        names = ", ".join(sorted(ctx.cluster.nodes)[:10]) or "none"
        raise BadRequest(f"there is no node {name!r}; there is {names}")


def drain(ctx: RequestContext, query: cp.Drain) -> views.View:
    _check_node(ctx, query.node)
    ctx.apply(events.DrainRequested(query.node, query.reason))
    return views.node(ctx.cluster, ctx.cluster.nodes[query.node])


def resize(ctx: RequestContext, query: cp.Resize) -> Operation:
    nodes = ctx.cluster.nodes
    local = (name for name in ctx.agents if nodes[name].local)
    name = query.node or next(local, None)
    if name is None:
        raise BadRequest("this pool has no agent on this machine, so there is nothing to resize")
    if name not in ctx.agents:
        names = ", ".join(sorted(ctx.agents)[:10]) or "none"
        raise BadRequest(f"no node {name!r} is connected; there is {names}")
    node = nodes[name]
    ctx.agents[name].send(ap.SetCpus(query.cpus))

    def is_confirmed() -> bool:
        return (node.resized or node.info).cpus == query.cpus

    yield from ctx.operations.until(is_confirmed, _ANSWER_TIMEOUT_S)
    if not is_confirmed():
        raise BadRequest(f"node {name} has not yet confirmed its new size")
    if node.local:
        ctx.lifecycle.on_resized(query.cpus)
    return views.node(ctx.cluster, node)


def list_workers(ctx: ReadContext, query: cp.ListWorkers) -> Operation:
    """A node that does not answer in time is left out."""
    if not isinstance(ctx, RequestContext):
        return []
    rpc = AgentRpc(ctx.operations, ap.WorkerList)
    for agent in ctx.agents.values():
        rpc.ask(agent, ap.QueryWorkers(rpc.id))
    answers = yield from rpc.answers(_ANSWER_TIMEOUT_S)
    return [
        {"id": number, "node": name, "pid": pid, "state": state, "job": job, "external": external}
        for name, answer in answers.items()
        for number, pid, state, job, external in answer.workers
    ]


def list_housekeeping(ctx: ReadContext, _: cp.ListHousekeeping) -> list[views.View]:
    grants: dict[int, list[Attempt]] = {}
    for each in ctx.cluster.attempts.values():
        if each.phase != "running" and not each.is_warm:
            grants[each.shown_id] = each.gang.ranks if each.gang else [each]

    def nodes(ranks: list[Attempt], *phases: str) -> list[str]:
        return [each.lane.node.name for each in ranks if each.phase in phases]

    return [
        {
            "job": ranks[0].job_id,
            "attempt": attempt,
            "since": ctx.journal.event_times(ranks[0].job_id).get("finish", time.time()),
            "pending": nodes(ranks, "running", "housekeeping"),
            "held": nodes(ranks, "clean"),
            "released": nodes(ranks, "released"),
        }
        for attempt, ranks in grants.items()
    ]


def kill_housekeeping(ctx: RequestContext, query: cp.KillHousekeeping) -> Operation:
    if query.node is not None:
        _check_node(ctx, query.node)
    if query.job is not None:
        selections.one(ctx, query.job)
    chosen = [
        each
        for each in ctx.cluster.attempts.values()
        if each.phase == "housekeeping"
        and query.job in (None, each.job_id)
        and query.node in (None, each.lane.node.name)
    ]
    for each in chosen:
        ctx.apply(events.HousekeepingKilled(each.id))
    while any(
        each.phase == "housekeeping"
        and each.lane.node.presence == "connected"
        and each.id not in each.lane.node.stuck
        for each in chosen
    ):
        yield False
    return [
        {"job": each.job_id, "node": each.lane.node.name, "ended": each.phase != "housekeeping"}
        for each in chosen
    ]
