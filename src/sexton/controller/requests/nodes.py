"""Answers what only agents know or can do: their workers, processes and size."""

from collections.abc import Callable
from typing import Any

from msgspec import structs

from sexton.controller import views
from sexton.controller.controller import Controller, Operation
from sexton.controller.operations import AgentRpc
from sexton.controller.requests import selections
from sexton.controller.requests.selections import BadRequest
from sexton.protocol import client as cp
from sexton.protocol.agent import ProcessList, QueryProcesses, QueryWorkers, SetCpus, WorkerList

_ANSWER_S = 5.0
_MAX_RANKS = 16


def _list_workers(controller: Controller, query: cp.ListWorkers) -> Operation:
    """A node that does not answer in time is left out."""
    rpc = AgentRpc(controller, WorkerList)
    for agent in controller.agents.values():
        rpc.ask(agent, QueryWorkers(rpc.number))
    answers = yield from rpc.answers(_ANSWER_S)
    return [
        {"id": number, "node": name, "pid": pid, "state": state, "job": job, "external": external}
        for name, answer in answers.items()
        for number, pid, state, job, external in answer.workers
    ]


def _list_processes(controller: Controller, query: cp.ListProcesses) -> Operation:
    """For each of the job's first nodes that answers in time."""
    job = controller.cluster.jobs.get(selections.one(controller, query.job).id)
    rpc = AgentRpc(controller, ProcessList)
    for rank in controller.cluster.ranks(job)[:_MAX_RANKS] if job else ():
        if rank.began and (agent := controller.agents.get(rank.lane.node.name)):
            rpc.ask(agent, QueryProcesses(rpc.number, rank.id))
    answers = yield from rpc.answers(_ANSWER_S)
    return [
        {"node": name, "count": tree.count, "processes": list(map(structs.asdict, tree.members))}
        for name, tree in answers.items()
    ]


def _resize(controller: Controller, query: cp.Resize) -> Operation:
    nodes = controller.cluster.nodes
    local = (name for name in controller.agents if nodes[name].local)
    name = query.node or next(local, None)
    if name is None:
        raise BadRequest("this pool has no agent on this machine, so there is nothing to resize")
    if name not in controller.agents:
        names = ", ".join(sorted(controller.agents)[:10]) or "none"
        raise BadRequest(f"no node {name!r} is connected; there is {names}")
    node = nodes[name]
    controller.agents[name].order(SetCpus(query.cpus))
    controller.loop.soon(controller.settle)

    def has_heard() -> bool:
        return (node.resized or node.info).cpus == query.cpus

    yield from controller.until(has_heard, _ANSWER_S)
    if not has_heard():
        raise BadRequest(f"node {name} has not yet confirmed its new size")
    if node.local:
        controller.on_resize(query.cpus)
    return views.node(controller.cluster, node)


ANSWERS: dict[type, Callable[[Controller, Any], Any]] = {
    cp.ListWorkers: _list_workers,
    cp.ListProcesses: _list_processes,
    cp.Resize: _resize,
    cp.AwaitCpus: lambda controller, _: None,  # only a job has any to wait for
}
