"""Which jobs no node can ever run, counting the nodes that pilots have yet to bring.

An amount that is left to the engine counts as enough, until a node of that pilot shows it.
"""

import re
from collections import Counter
from typing import NamedTuple

from sexton.core import pilots, shared
from sexton.core.state import ClusterState, NodeState
from sexton.model import resources
from sexton.model.jobs import UNIT
from sexton.model.pilots import PilotRecord, PilotSpec
from sexton.model.resources import Requirements, Resources
from sexton.model.time_limits import deadlines

# Of an automatic pilot's time, this much is sure to be left once its nodes have joined.
_LEFT_AT_JOIN = 0.99


class _Prospect(NamedTuple):
    """Some nodes that are alike, present or to come."""

    nodes: int
    total: Resources
    has_name: bool  # the one that the job asks for, if it asks
    python: str | None  # None: it runs any client's functions
    has_time: bool
    pilot: int | None


def size(cluster: ClusterState, pilot: PilotRecord, need: Requirements) -> Resources:
    """Of one of its nodes. Where that is not known, it is what the job needs."""
    scaler = cluster.autoscalers.get(pilot.parent or pilot.id)
    if scaler and scaler.total:
        return scaler.total
    agent = pilot.request.agent
    gpus = len(agent.gpus) if isinstance(agent.gpus, tuple) else agent.gpus
    devices = [UNIT] * (-(-need.gpus // UNIT) if gpus is None else gpus)
    memory = agent.memory or dict(need.counts).get("memory", 0)
    counts = {"memory": memory, **dict(agent.resources)}
    return Resources(agent.cpus or need.cpus, devices, counts, need.pinned)


def has_time(request: PilotSpec, need: Requirements) -> bool:
    """Whether a new pilot lasts long enough for the job."""
    if request.time_s is None:
        return True
    limit = deadlines(request.time_s * (_LEFT_AT_JOIN if request.auto else 1), request.margin_s)
    return need.lasts_s(limit.grace_s) < limit.last_start_s


def lack_of_time(need: Requirements) -> str:
    if not (need.time_s or need.grace_s):
        return "needs a node, but the pilots are about to reach their time limits"
    return (
        f"needs {need.describe_time()}, but no pilot has that much time left; "
        "ask for less, or give a pilot more time"
    )


def _of_node(cluster: ClusterState, node: NodeState, need: Requirements) -> _Prospect:
    total = resources.offered(node.resized) if node.resized else node.total
    python = None if node.local and need.brings_python else node.info.python
    has_name, in_time = need.node in (None, node.name), node.has_time(need, cluster.now)
    return _Prospect(1, total, has_name, python, in_time, node.info.pilot)


def _of_pilot(cluster: ClusterState, pilot: PilotRecord, need: Requirements) -> _Prospect:
    request = pilot.request
    if request.auto:
        most = 1 if need.one_pilot else request.most
        nodes, has_name = 0 if pilot.stop_mode else most * request.nodes, need.node is None
    else:
        nodes = pilots.nodes_to_come(pilot)
        has_name = need.node is None or bool(re.search(rf"\.p{pilot.id}(\.\d+)?$", need.node))
    total = size(cluster, pilot, need)
    return _Prospect(nodes, total, has_name, request.python, has_time(request, need), pilot.id)


def why_never(cluster: ClusterState, need: Requirements) -> str | None:
    """Completes "a job ...". A node that is drained, busy or out of touch may yet run it."""
    if why := shared.why_never(cluster, need):
        return why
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
    if not (found := [each for each in found if each.has_time]):
        return lack_of_time(need)
    if (count := sum(each.nodes for each in found)) < need.nodes:
        return f"needs {need.nodes} nodes, but only {count} can run it"
    by_pilot = Counter[int | None]()
    for each in found:
        by_pilot[each.pilot] += each.nodes
    if need.one_pilot and (most := max(by_pilot.values())) < need.nodes:
        return (
            f"needs {need.nodes} nodes of one pilot, but none has more than {most} that can run it"
        )
    return None
