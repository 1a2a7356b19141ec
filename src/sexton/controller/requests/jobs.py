"""Answers clients' questions. One that takes long, or waits, is a generator: see `Operation`."""

import time
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import msgspec

from sexton.controller import views
from sexton.controller.controller import Controller, Operation
from sexton.controller.operations import AgentRpc
from sexton.controller.requests import finished, overview, pilots, selections, timeline
from sexton.controller.requests import nodes as worker_questions
from sexton.controller.requests.selections import BadRequest
from sexton.core import explain
from sexton.core.events import (
    DrainRequested,
    HousekeepingKilled,
    PilotStopRequested,
    SignalRequested,
    StopRequested,
)
from sexton.core.state import Attempt
from sexton.journal.memory import JournalError
from sexton.model import resources
from sexton.protocol import client as cp
from sexton.protocol.agent import OutputTail, TailOutput
from sexton.store.transfer import read_values
from sexton.wire.frames import MAX_FRAME

_PEEK_S = 10.0


def only_looks(query: cp.Query) -> bool:
    """Then it may be dropped with its client."""
    stops = isinstance(query, cp.AwaitJobs) and query.stop_mode
    return not (stops or isinstance(query, cp.ForgetJobs | cp.RetryJobs | cp.Audit))


def answer(controller: Controller, ask: cp.Request) -> Operation:
    try:
        value = _ANSWERS[type(ask.query)](controller, ask.query)
        if isinstance(value, GeneratorType):
            value = yield from value
    except (BadRequest, JournalError) as error:
        return cp.Response(ask.id, None, str(error))
    if isinstance(value, list) and len(msgspec.msgpack.encode(value)) > MAX_FRAME - 100:
        return cp.Response(ask.id, None, "the answer is too large to send; ask for less")
    return cp.Response(ask.id, value)


def answer_while_stalled(controller: Controller, ask: cp.Request) -> cp.Response:
    query = ask.query
    if isinstance(query, cp.Status | cp.Down | cp.Explain | cp.Overview):
        return cp.Response(ask.id, _ANSWERS[type(query)](controller, query))
    if isinstance(query, cp.AwaitPilots):
        ids = query.pilots or list(controller.cluster.live_pilots)
        controller.apply(PilotStopRequested(query.stop_mode, ids))
    if isinstance(query, cp.AwaitJobs) and query.stop_mode:
        controller.apply(
            StopRequested(query.stop_mode, selections.live(controller, query.selection))
        )
        why = f"the {query.stop_mode} was sent, but is not recorded yet: {controller.stall}"
        return cp.Response(ask.id, None, why)
    return cp.Response(ask.id, None, controller.stall)


def _list_jobs(controller: Controller, query: cp.ListJobs) -> Operation:
    if not query.after:
        selections.check(controller, query.selection)
    for page in selections.pages(controller, query.selection, query.after):
        if page:
            if query.in_full:
                return [views.job_in_full(controller, row) for row in page]
            return [views.job(controller.cluster, row) for row in page]
        yield True
    return []


def _show_job(controller: Controller, query: cp.ShowJob) -> views.View:
    return views.job_in_full(controller, selections.one(controller, query.job))


def _await_jobs(controller: Controller, query: cp.AwaitJobs) -> Operation:
    cluster = controller.cluster
    selections.check(controller, query.selection)
    ids = selections.live(controller, query.selection)
    answer = {"live": selections.as_ranges(ids), "last": cluster.last_job}
    if query.stop_mode:
        yield from controller.stop(query.stop_mode, ids[:])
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


def _signal_jobs(controller: Controller, query: cp.SignalJobs) -> list[int]:
    cluster = controller.cluster
    selections.check(controller, query.selection)
    signalled = []
    for job_id in selections.live(controller, query.selection):
        ranks = cluster.ranks(cluster.jobs[job_id])
        if any(each.began and each.lane.node.presence == "connected" for each in ranks):
            controller.apply(SignalRequested(job_id, query.signal))
            signalled.append(job_id)
    return signalled


def _list_events(controller: Controller, query: cp.ListEvents) -> Operation:
    job, cluster = query.job, controller.cluster
    if job is not None and not query.after:
        selections.one(controller, job)
    while not (found := controller.history.events(job, query.after)) and query.wait:
        held = (each.job_id for each in cluster.attempts.values())
        if job is not None and job not in cluster.jobs and job not in held:
            break
        yield False
    return [views.event(*each) for each in found]


def _read_output(controller: Controller, query: cp.ReadOutput) -> Operation:
    """A job that runs again begins its output anew."""
    cluster = controller.cluster
    while True:
        row = selections.one(controller, query.job)
        attempt = row.final.attempts if row.final else cluster.jobs[row.id].attempts
        offset = query.offset if attempt == query.attempt else 0
        answer = {"attempt": attempt, "offset": offset, "final": bool(row.final), "data": b""}
        if row.final:
            values = row.final.outcome.output(query.stream)
            return answer | {"data": read_values(controller.blobs.directory, values, offset)}
        job = cluster.jobs[row.id]
        running = cluster.attempts.get(job.attempt or 0)
        agent = running and running.began and controller.agents.get(running.lane.node.name)
        if not running or not agent:
            return answer
        rpc = AgentRpc(controller, OutputTail)
        rpc.ask(agent, TailOutput(rpc.number, running.id, query.stream, offset))
        peeked = (yield from rpc.answers(_PEEK_S)).get(agent.name)
        if job.id in cluster.jobs:
            return answer | {"data": peeked.data if peeked else b""}


def _list_nodes(controller: Controller, _: cp.ListNodes) -> list[views.View]:
    cluster = controller.cluster
    return [views.node(cluster, node) for _, node in sorted(cluster.nodes.items())]


def _complete(controller: Controller, query: cp.EnsureAgent) -> Operation:
    """None if the service is going down."""
    if controller.complete and not controller.closing:
        yield from controller.complete(query.setup)
    return None if controller.closing else views.status(controller)


def _down(controller: Controller, query: cp.Down) -> None:
    controller.close_within(query.timeout_s)


def _explain(controller: Controller, query: cp.Explain) -> str | None:
    if controller.cluster.live_pilots and controller.owner is not None:
        return None  # a private pool would refuse the job, but this one may grow
    return explain.why_never(controller.cluster, resources.need_of(query.options, query.python))


def _check_node(controller: Controller, name: str) -> None:
    if name not in controller.cluster.nodes:
        names = ", ".join(sorted(controller.cluster.nodes)[:10]) or "none"
        raise BadRequest(f"there is no node {name!r}; there is {names}")


def _drain(controller: Controller, query: cp.Drain) -> views.View:
    _check_node(controller, query.node)
    controller.apply(DrainRequested(query.node, query.reason))
    return views.node(controller.cluster, controller.cluster.nodes[query.node])


def _list_housekeeping(controller: Controller, _: cp.ListHousekeeping) -> list[views.View]:
    grants: dict[int, list[Attempt]] = {}
    for each in controller.cluster.attempts.values():
        if each.phase != "running":
            grants[each.gang.id if each.gang else each.id] = (
                each.gang.ranks if each.gang else [each]
            )

    def nodes(ranks: list[Attempt], *phases: str) -> list[str]:
        return [each.lane.node.name for each in ranks if each.phase in phases]

    return [
        {
            "job": ranks[0].job_id,
            "attempt": attempt,
            "since": controller.history.facts(ranks[0].job_id).get("finish", time.time()),
            "pending": nodes(ranks, "running", "housekeeping"),
            "held": nodes(ranks, "clean"),
            "released": nodes(ranks, "released"),
        }
        for attempt, ranks in grants.items()
    ]


def _kill_housekeeping(controller: Controller, query: cp.KillHousekeeping) -> Operation:
    if query.node is not None:
        _check_node(controller, query.node)
    if query.job is not None:
        selections.one(controller, query.job)
    chosen = [
        each
        for each in controller.cluster.attempts.values()
        if each.phase == "housekeeping"
        and query.job in (None, each.job_id)
        and query.node in (None, each.lane.node.name)
    ]
    for each in chosen:
        controller.apply(HousekeepingKilled(each.id))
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


def _audit(controller: Controller, query: cp.Audit) -> Operation:
    from sexton.controller.requests import audit

    return audit.run(controller, fix=query.fix)


_ANSWERS: dict[type, Callable[[Controller, Any], Any]] = {
    cp.Status: lambda controller, _: views.status(controller),
    cp.ListJobs: _list_jobs,
    cp.ShowJob: _show_job,
    cp.AwaitJobs: _await_jobs,
    cp.SignalJobs: _signal_jobs,
    cp.RetryJobs: finished.retry,
    cp.ForgetJobs: finished.forget,
    cp.ListEvents: _list_events,
    cp.ReadOutput: _read_output,
    cp.ListNodes: _list_nodes,
    cp.EnsureAgent: _complete,
    cp.Down: _down,
    cp.Explain: _explain,
    cp.Drain: _drain,
    cp.ListHousekeeping: _list_housekeeping,
    cp.KillHousekeeping: _kill_housekeeping,
    cp.Audit: _audit,
    cp.Overview: overview.answer,
    cp.ListTimelineEvents: timeline.answer,
    **pilots.ANSWERS,
    **worker_questions.ANSWERS,
}
