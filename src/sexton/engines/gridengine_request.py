"""Puts a pilot's size into the terms of one Grid Engine cluster, as each site names its own."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sexton.engines import gridengine_text
from sexton.engines.errors import EngineError
from sexton.model.jobs import UNIT
from sexton.model.pilots import PilotSpec
from sexton.model.units import show_size

_GPUS = ("gpu", "gpus", "ngpus", "gpu_card", "cuda")
# An agent must have time to start. It keeps to a shorter time by itself.
_MIN_TIME_S = 60

# Runs one of Grid Engine's commands.
RunTool = Callable[..., str]


class SlotRequest(NamedTuple):
    flags: list[str]
    on_each_node: int


class ParallelEnvironment(NamedTuple):
    name: str
    rule: str  # how it spreads slots over hosts
    reaches_hosts: bool  # it lets `qrsh -inherit` start a task

    @classmethod
    def read(cls, run: RunTool, name: str) -> "ParallelEnvironment":
        shown = gridengine_text.settings(run("qconf", "-sp", name))
        return cls(name, shown.get("allocation_rule", ""), shown.get("control_slaves") == "TRUE")

    def why_unfit(self, nodes: int, cpus: int | None) -> str:
        if self.rule.isdecimal() and cpus not in (None, int(self.rule)):
            return f"gives {self.rule} slots on each host"
        if nodes > 1 and self.rule == "$pe_slots":
            return "keeps to one host"
        if nodes > 1 and not self.reaches_hosts:
            return "lacks control_slaves"
        return ""

    @property
    def may_spread(self) -> bool:
        return self.rule in ("$fill_up", "$round_robin")


def _names(run: RunTool) -> list[str]:
    try:
        return run("qconf", "-spl").split()
    except EngineError as error:
        if "no parallel environment" in str(error):
            return []
        raise


def _host_sizes(run: RunTool, name: str) -> list[int]:
    """The slots of each host that offers the environment."""
    slots = Counter[str]()
    for queue in gridengine_text.xml(run("qstat", "-xml", "-f", "-pe", name)).iter("Queue-List"):
        host = queue.findtext("name", "").partition("@")[2]
        slots[host] = max(slots[host], int(queue.findtext("slots_total", "0")))
    return [count for count in slots.values() if count]


def slot_requests(run: RunTool, request: PilotSpec, unfit: list[str]) -> Iterator[SlotRequest]:
    """The ways to ask for the pilot's CPUs, the best first. `unfit` gets why others are none."""
    nodes, cpus = request.nodes, request.agent.cpus and request.agent.cpus // UNIT
    if nodes == 1 and cpus in (None, 1) and not request.pe:
        yield SlotRequest([], 1)
        return
    names = _names(run)
    if request.pe and request.pe not in names:
        known = f"there are {', '.join(names)}" if names else "this cluster has none"
        raise EngineError(f"there is no parallel environment {request.pe!r}; {known}")
    found = [ParallelEnvironment.read(run, each) for each in names if request.pe in (None, each)]
    # Only a fixed rule is sure to give what was asked, and one slot at a time spreads best.
    found.sort(key=lambda each: (each.may_spread, (each.rule == "$fill_up") == (cpus in (None, 1))))
    for each in found:
        why = each.why_unfit(nodes, cpus)
        if nodes == 1 and each.may_spread and not request.pe:
            why = "may spread them over several hosts"
        sizes = [] if why else _host_sizes(run, each.name)
        if not why and (cpus or 1) > max(sizes, default=0):
            why = f"has at most {max(sizes)} slots on a host" if sizes else "is in no queue"
        if why:
            unfit.append(f"{each.name} {why}")
            continue
        if each.rule.isdecimal():
            count = int(each.rule)
        elif cpus or nodes == 1 or each.rule != "$fill_up":
            count = cpus or 1
        else:  # it goes on to another host only when one is full
            count = Counter(sizes).most_common(1)[0][0]
        yield SlotRequest(["-pe", each.name, str(nodes * count)], count)
    if not request.pe and not names:
        unfit.append("this cluster has none")


def limits(request: PilotSpec) -> list[str]:
    wanted = [f"h_rt={max(math.ceil(request.time_s), _MIN_TIME_S)}"] if request.time_s else []
    wanted += [f"hostname={'|'.join(request.hosts)}"] if request.hosts else []
    return [word for each in wanted for word in ("-l", each)]


def _part(kind: str, slots: SlotRequest, nodes: int) -> float:
    """Of one node's amount, what is written in the request."""
    return {"YES": 1 / slots.on_each_node, "JOB": nodes}.get(kind, 1)


def amounts(run: RunTool, request: PilotSpec, slots: SlotRequest) -> tuple[list[str], list[str]]:
    """The flags for memory and GPUs: those that `qsub -w v` can judge, and those that it cannot."""
    agent, counted, measured = request.agent, [], []
    kinds = gridengine_text.resources(run("qconf", "-sc")) if agent.memory or agent.gpus else {}
    if agent.memory:
        _check_memory(run, agent.memory)
        if name := next((n for n in gridengine_text.MEMORY if kinds.get(n, "NO") != "NO"), None):
            size = agent.memory * _part(kinds[name], slots, request.nodes)
            counted += ["-l", f"{name}={math.ceil(size / 2**20)}M"]
        elif "mem_free" in kinds:
            measured += ["-l", f"mem_free={math.ceil(agent.memory / 2**20)}M"]
    if isinstance(agent.gpus, int) and agent.gpus:
        if name := next((each for each in _GPUS if each in kinds), None):
            count = agent.gpus * _part(kinds[name], slots, request.nodes)
            counted += ["-l", f"{name}={math.floor(count * 1e6 + 1e-3) / 1e6:g}"]
        elif not {"-l", "-q"} & set(map(os.fsdecode, request.arguments)):
            raise EngineError(
                f"this cluster counts no GPUs as {', '.join(_GPUS)}; "
                "ask for them in its own way, with the argument -l or -q"
            )
    return counted, measured


def _check_memory(run: RunTool, memory: int) -> None:
    values = gridengine_text.xml(run("qhost", "-xml")).iter("hostvalue")
    totals = [gridengine_text.size(e.text or "") for e in values if e.get("name") == "mem_total"]
    known = list(filter(None, totals))
    # A host that is down shows no size, and nor does the line for the whole cluster.
    if known and len(known) >= len(totals) - 1 and memory > max(known):
        raise EngineError(f"it can never be granted: no host has more than {show_size(max(known))}")
