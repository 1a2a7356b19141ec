"""Answers clients' questions. One that takes long, or waits, is a generator: see `Chore`."""

import time
from collections.abc import Callable
from types import GeneratorType
from typing import Any

import msgspec

from sexton.controller import views
from sexton.controller.controller import Chore, Controller
from sexton.controller.operations import Inquiry
from sexton.controller.requests import finished, overview, pilots, selections, timeline
from sexton.controller.requests import nodes as worker_questions
from sexton.controller.requests.selections import BadQuestion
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
from sexton.protocol.agent import Peek, Peeked
from sexton.store.transfer import read_values
from sexton.wire.frames import LARGEST_FRAME

_PEEK_S = 10.0


def only_looks(question: cp.Question) -> bool:
    """Then it may be dropped with its client."""
    stops = isinstance(question, cp.AwaitJobs) and question.verb
    return not (stops or isinstance(question, cp.ForgetJobs | cp.RetryJobs | cp.Audit))


def answer(controller: Controller, ask: cp.Ask) -> Chore:
    try:
        value = _ANSWERS[type(ask.question)](controller, ask.question)
        if isinstance(value, GeneratorType):
            value = yield from value
    except (BadQuestion, JournalError) as error:
        return cp.Answer(ask.id, None, str(error))
    if isinstance(value, list) and len(msgspec.msgpack.encode(value)) > LARGEST_FRAME - 100:
        return cp.Answer(ask.id, None, "the answer is too large to send; ask for less")
    return cp.Answer(ask.id, value)


def answer_while_stalled(controller: Controller, ask: cp.Ask) -> cp.Answer:
    question = ask.question
    if isinstance(question, cp.Status | cp.Down | cp.Explain | cp.Overview):
        return cp.Answer(ask.id, _ANSWERS[type(question)](controller, question))
    if isinstance(question, cp.AwaitPilots):
        ids = question.pilots or list(controller.world.live_pilots)
        controller.apply(PilotStopRequested(question.verb, ids))
    if isinstance(question, cp.AwaitJobs) and question.verb:
        controller.apply(
            StopRequested(question.verb, selections.live(controller, question.selection))
        )
        why = f"the {question.verb} was sent, but is not recorded yet: {controller.stall}"
        return cp.Answer(ask.id, None, why)
    return cp.Answer(ask.id, None, controller.stall)


def _list_jobs(controller: Controller, question: cp.ListJobs) -> Chore:
    if not question.after:
        selections.check(controller, question.selection)
    for page in selections.pages(controller, question.selection, question.after):
        if page:
            if question.in_full:
                return [views.job_in_full(controller, row) for row in page]
            return [views.job(controller.world, row) for row in page]
        yield True
    return []


def _show_job(controller: Controller, question: cp.ShowJob) -> views.View:
    return views.job_in_full(controller, selections.one(controller, question.job))


def _await_jobs(controller: Controller, question: cp.AwaitJobs) -> Chore:
    world = controller.world
    selections.check(controller, question.selection)
    ids = selections.live(controller, question.selection)
    answer = {"live": selections.as_ranges(ids), "last": world.last_job}
    if question.verb:
        yield from controller.stop(question.verb, ids[:])
        yield True
    while True:
        while ids and ids[-1] not in world.jobs:
            ids.pop()
        if ids and not question.patient and world.counts["stuck"]:
            ids = [each for each in ids if each in world.jobs]
            if all(world.jobs[each].state == "stuck" for each in ids):
                return answer | {"stuck": ids}
        if not ids:
            return answer | {"stuck": []}
        yield False


def _signal_jobs(controller: Controller, question: cp.SignalJobs) -> list[int]:
    world = controller.world
    selections.check(controller, question.selection)
    signalled = []
    for job_id in selections.live(controller, question.selection):
        ranks = world.ranks(world.jobs[job_id])
        if any(each.began and each.lane.node.presence == "connected" for each in ranks):
            controller.apply(SignalRequested(job_id, question.signal))
            signalled.append(job_id)
    return signalled


def _list_events(controller: Controller, question: cp.ListEvents) -> Chore:
    job, world = question.job, controller.world
    if job is not None and not question.after:
        selections.one(controller, job)
    while not (found := controller.history.events(job, question.after)) and question.wait:
        held = (each.job_id for each in world.attempts.values())
        if job is not None and job not in world.jobs and job not in held:
            break
        yield False
    return [views.event(*each) for each in found]


def _read_output(controller: Controller, question: cp.ReadOutput) -> Chore:
    """A job that runs again begins its output anew."""
    world = controller.world
    while True:
        row = selections.one(controller, question.job)
        attempt = row.final.attempts if row.final else world.jobs[row.id].attempts
        offset = question.offset if attempt == question.attempt else 0
        answer = {"attempt": attempt, "offset": offset, "final": bool(row.final), "data": b""}
        if row.final:
            values = row.final.outcome.output(question.stream)
            return answer | {"data": read_values(controller.blobs.directory, values, offset)}
        job = world.jobs[row.id]
        running = world.attempts.get(job.attempt or 0)
        agent = running and running.began and controller.agents.get(running.lane.node.name)
        if not running or not agent:
            return answer
        inquiry = Inquiry(controller, Peeked)
        inquiry.ask(agent, Peek(inquiry.number, running.id, question.stream, offset))
        peeked = (yield from inquiry.answers(_PEEK_S)).get(agent.name)
        if job.id in world.jobs:
            return answer | {"data": peeked.data if peeked else b""}


def _list_nodes(controller: Controller, _: cp.ListNodes) -> list[views.View]:
    world = controller.world
    return [views.node(world, node) for _, node in sorted(world.nodes.items())]


def _complete(controller: Controller, question: cp.Complete) -> Chore:
    """None if the service is going down."""
    if controller.complete and not controller.closing:
        yield from controller.complete(question.setup)
    return None if controller.closing else views.status(controller)


def _down(controller: Controller, question: cp.Down) -> None:
    controller.close_within(question.timeout_s)


def _explain(controller: Controller, question: cp.Explain) -> str | None:
    if controller.world.live_pilots and controller.owner is not None:
        return None  # a private pool would refuse the job, but this one may grow
    return explain.why_never(controller.world, resources.need_of(question.options, question.python))


def _check_node(controller: Controller, name: str) -> None:
    if name not in controller.world.nodes:
        names = ", ".join(sorted(controller.world.nodes)[:10]) or "none"
        raise BadQuestion(f"there is no node {name!r}; there is {names}")


def _drain(controller: Controller, question: cp.Drain) -> views.View:
    _check_node(controller, question.node)
    controller.apply(DrainRequested(question.node, question.reason))
    return views.node(controller.world, controller.world.nodes[question.node])


def _list_housekeeping(controller: Controller, _: cp.ListHousekeeping) -> list[views.View]:
    grants: dict[int, list[Attempt]] = {}
    for each in controller.world.attempts.values():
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


def _kill_housekeeping(controller: Controller, question: cp.KillHousekeeping) -> Chore:
    if question.node is not None:
        _check_node(controller, question.node)
    if question.job is not None:
        selections.one(controller, question.job)
    chosen = [
        each
        for each in controller.world.attempts.values()
        if each.phase == "housekeeping"
        and question.job in (None, each.job_id)
        and question.node in (None, each.lane.node.name)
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


def _audit(controller: Controller, question: cp.Audit) -> Chore:
    from sexton.controller.requests import audit

    return audit.run(controller, fix=question.fix)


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
    cp.Complete: _complete,
    cp.Down: _down,
    cp.Explain: _explain,
    cp.Drain: _drain,
    cp.ListHousekeeping: _list_housekeeping,
    cp.KillHousekeeping: _kill_housekeeping,
    cp.Audit: _audit,
    cp.Overview: overview.answer,
    cp.ListMoments: timeline.answer,
    **pilots.ANSWERS,
    **worker_questions.ANSWERS,
}
