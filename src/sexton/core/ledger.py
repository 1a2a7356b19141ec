"""Grants and releases, and which nodes take more. Nothing else changes what is free."""

from functools import lru_cache
from typing import Any

from sexton.core import lanes, queues, shared
from sexton.core.state import Attempt, ClusterState, NodeState
from sexton.model import resources
from sexton.model.resources import Requirements

_FINAL, _PARTIAL = {"final": True}, {"final": False}


@lru_cache(maxsize=256)
def grant_detail(need: Requirements, devices: tuple[int, ...]) -> dict[str, Any]:
    amounts = {name: amount for name, amount in resources.show_need(need).items() if amount}
    return {"resources": amounts} | ({"devices": devices} if devices else {})


def grant(cluster: ClusterState, attempt: Attempt) -> None:
    assert resources.fits(attempt.need, attempt.lane.node.free)
    hold(cluster, attempt)
    attempt.lane.node.grants += 1
    cluster.record_grant("grant", attempt, grant_detail(attempt.need, attempt.devices))


def hold(cluster: ClusterState, attempt: Attempt) -> None:
    node = attempt.lane.node
    assert not attempt.granted
    attempt.granted = True
    resources.add(node.free, attempt.need, attempt.devices, -1)
    if attempt.need.shared:
        _count_shared(cluster, attempt, 1)
        cluster.shared_holders[attempt.id] = attempt
    if not node.free.cpus:
        cluster.with_free_cpus.pop(node.name, None)


def release(cluster: ClusterState, attempt: Attempt, *, final: bool) -> None:
    node = attempt.lane.node
    assert attempt.granted and node.free.cpus + attempt.need.cpus <= node.total.cpus
    attempt.granted = False
    resources.add(node.free, attempt.need, attempt.devices, 1)
    if attempt.need.shared:
        _count_shared(cluster, attempt, -1)
        del cluster.shared_holders[attempt.id]
    if node.open and node.free.cpus and not node.owes_cpus:
        cluster.with_free_cpus[node.name] = node
    cluster.record_grant("release", attempt, _FINAL if final else _PARTIAL)


def _count_shared(cluster: ClusterState, attempt: Attempt, sign: int) -> None:
    """A gang holds them from its first grant to its last release."""
    others = attempt.gang.ranks if attempt.gang else ()
    if not any(each.granted and each is not attempt for each in others):
        for name, amount in attempt.need.shared:
            cluster.shared_held[name] += sign * amount


def recount_shared(cluster: ClusterState) -> None:
    granted = (each for each in cluster.attempts.values() if each.granted and each.need.shared)
    cluster.shared_holders = {each.id: each for each in granted}
    cluster.shared_held.clear()
    for each in shared.holders(cluster):
        cluster.shared_held.update(dict(each.need.shared))


def shift(attempt: Attempt, need: Requirements) -> None:
    """Changes what a granted attempt holds."""
    free = attempt.lane.node.free
    resources.add(free, attempt.need, attempt.devices, 1)
    resources.add(free, need, attempt.devices, -1)
    assert attempt.granted and free.cpus >= 0
    attempt.need = need


def refresh(cluster: ClusterState, node: NodeState) -> None:
    """Call it after anything that may open or close the node."""
    if node.resized:
        _try_resize(cluster, node)
    is_open = node.presence == "connected" and not (
        node.leaving or node.drain is not None or node.stuck or node.presumed_lost or node.resized
    )
    if is_open and node.free.cpus and not node.owes_cpus:
        cluster.with_free_cpus[node.name] = node
    else:
        cluster.with_free_cpus.pop(node.name, None)
    if is_open != node.open:
        node.open = is_open
        queues.on_nodes_changed(cluster)
        for attempt in node.attempts.values():
            if not attempt.need.warm:
                lanes.close(cluster, attempt.lane)
            elif attempt.lane.lane_key:
                lanes.end_warm(cluster, attempt.lane)


def _try_resize(cluster: ClusterState, node: NodeState) -> None:
    assert node.resized
    total = resources.offered(node.resized)
    free = resources.copy(total)
    for attempt in node.attempts.values():
        if attempt.granted:
            if any(index >= len(free.devices) for index in attempt.devices):
                return
            resources.add(free, attempt.need, attempt.devices, -1)
    if resources.is_nonnegative(free):
        node.info, node.resized, node.total, node.free = node.resized, None, total, free
        cluster.record_node_event("capacity", node, {"total": resources.show(total)})
        queues.on_nodes_changed(cluster)
