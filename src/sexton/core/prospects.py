"""Which jobs no node can ever run, counting the nodes that pilots have yet to bring.

An amount that is left to the engine counts as enough, until a node of that pilot shows it.
"""

import math
import re
from typing import NamedTuple

from sexton.core import pilots
from sexton.core.state import ClusterState, NodeState
from sexton.model import resources
from sexton.model.jobs import UNIT
from sexton.model.pilots import PilotRecord, margin_s
from sexton.model.resources import Requirements, Resources

# Of an automatic pilot's time, this much is sure to be left for a job.
USABLE = 0.9


class _Prospect(NamedTuple):
    """Some nodes that are alike, present or to come."""

    nodes: int
    total: Resources
    has_name: bool  # the one that the job asks for, if it asks
    python: str | None  # None: it runs any client's functions
    time_s: float


def size(cluster: ClusterState, pilot: PilotRecord, need: Requirements) -> Resources:
    """Of one of its nodes. Where that is not known, it is what the job needs."""
    scaler = cluster.autoscalers.get(pilot.parent or pilot.id)
    if scaler and scaler.total:
        return scaler.total
    agent = pilot.request.agent
    gpus = len(agent.gpus) if isinstance(agent.gpus, tuple) else agent.gpus
    devices = [UNIT] * (-(-need.gpus // UNIT) if gpus is None else gpus)
    memory = agent.memory or dict(need.counts).get("memory", 0)
    return Resources(agent.cpus or need.cpus, devices, {"memory": memory, **dict(agent.resources)})


def _of_node(cluster: ClusterState, node: NodeState, need: Requirements) -> _Prospect:
    total = resources.offered(node.resized) if node.resized else node.total
    python = None if node.local and need.brings_python else node.info.python
    time_s = math.inf if node.ends_at is None else node.ends_at - cluster.now
    return _Prospect(1, total, need.node in (None, node.name), python, time_s)


def _of_pilot(cluster: ClusterState, pilot: PilotRecord, need: Requirements) -> _Prospect:
    request, time_s = pilot.request, pilot.request.time_s or math.inf
    if request.auto:
        nodes, has_name = 0 if pilot.stop_mode else request.most * request.nodes, need.node is None
        time_s *= USABLE
    else:
        nodes = pilots.nodes_to_come(pilot)
        has_name = need.node is None or bool(re.search(rf"\.p{pilot.id}(\.\d+)?$", need.node))
        time_s -= margin_s(time_s)
    return _Prospect(nodes, size(cluster, pilot, need), has_name, request.python, time_s)


def why_never(cluster: ClusterState, need: Requirements) -> str | None:
    """Completes "a job ...". A node that is drained, busy or out of touch may yet run it."""
    # A local agent that has gone is replaced.
    nodes = [n for n in cluster.nodes.values() if n.local or (n.is_present and not n.leaving)]
    found = [_of_node(cluster, node, need) for node in nodes]
    found += (_of_pilot(cluster, pilot, need) for pilot in cluster.live_pilots.values())
    if not (found := [each for each in found if each.nodes]):
        return "needs a node, but there is none, and no pilot will bring one"
    if not (found := [each for each in found if each.has_name]):
        return (
            f"needs the node {need.node!r}, but there is no such node, and no pilot will bring it"
        )
    for name, amount in resources.amounts(need):
        most = max(resources.amount(each.total, name) for each in found)
        if amount > most:
            has = f"has more than {resources.show_amount_of(name, most)}" if most else "has any"
            return f"needs {resources.describe_amount(name, amount)}, but no node or pilot {has}"
    if not (found := [each for each in found if resources.fits(need, each.total)]):
        return f"needs {resources.describe(need)}, but no node or pilot has all of that"
    found = [each for each in found if not need.python or each.python in (None, need.python)]
    if not found:
        return f"needs Python {need.python} for its function, but no node or pilot has it"
    if not (found := [each for each in found if (need.time_s or -math.inf) < each.time_s]):
        return f"needs {need.time_s:g} s for its timeout, but no pilot has that much time left"
    if (count := sum(each.nodes for each in found)) < need.nodes:
        return f"needs {need.nodes} nodes, but only {count} can run it"
    return None
