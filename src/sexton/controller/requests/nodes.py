"""Answers what only agents know or can do: their workers, processes and size."""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from sexton.controller import views
from sexton.controller.controller import Chore, Controller
from sexton.controller.operations import Inquiry
from sexton.controller.requests import selections
from sexton.controller.requests.selections import BadQuestion
from sexton.protocol import client as cp
from sexton.protocol.agent import AskTree, AskWorkers, SetCpus, Tree, Workers

_ANSWER_S = 5.0
_MOST_RANKS = 16


def _list_workers(controller: Controller, question: cp.ListWorkers) -> Chore:
    """A node that does not answer in time is left out."""
    inquiry = Inquiry(controller, Workers)
    for agent in controller.agents.values():
        inquiry.ask(agent, AskWorkers(inquiry.number))
    answers = yield from inquiry.answers(_ANSWER_S)
    return [
        {"id": number, "node": name, "pid": pid, "state": state, "job": job, "external": external}
        for name, answer in answers.items()
        for number, pid, state, job, external in answer.workers
    ]


def _list_processes(controller: Controller, question: cp.ListProcesses) -> Chore:
    """For each of the job's first nodes that answers in time."""
    job = controller.world.jobs.get(selections.one(controller, question.job).id)
    inquiry = Inquiry(controller, Tree)
    for rank in controller.world.ranks(job)[:_MOST_RANKS] if job else ():
        if rank.began and (agent := controller.agents.get(rank.lane.node.name)):
            inquiry.ask(agent, AskTree(inquiry.number, rank.id))
    answers = yield from inquiry.answers(_ANSWER_S)
    return [
        {"node": name, "count": tree.count, "processes": list(map(structs.asdict, tree.members))}
        for name, tree in answers.items()
    ]


def _resize(controller: Controller, question: cp.Resize) -> Chore:
    nodes = controller.world.nodes
    local = (name for name in controller.agents if nodes[name].local)
    name = question.node or next(local, None)
    if name is None:
        raise BadQuestion("this pool has no agent on this machine, so there is nothing to resize")
    if name not in controller.agents:
        names = ", ".join(sorted(controller.agents)[:10]) or "none"
        raise BadQuestion(f"no node {name!r} is connected; there is {names}")
    node = nodes[name]
    controller.agents[name].order(SetCpus(question.cpus))
    controller.loop.soon(controller.settle)

    def has_heard() -> bool:
        return (node.resized or node.offer).cpus == question.cpus

    yield from controller.until(has_heard, _ANSWER_S)
    if not has_heard():
        raise BadQuestion(f"node {name} has not yet confirmed its new size")
    if node.local:
        controller.on_resize(question.cpus)
    return views.node(controller.world, node)


ANSWERS: dict[type, Callable[[Controller, Any], Any]] = {
    cp.ListWorkers: _list_workers,
    cp.ListProcesses: _list_processes,
    cp.Resize: _resize,
    cp.AwaitCpus: lambda controller, _: None,  # only a job has any to wait for
}
