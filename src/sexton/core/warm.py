"""Warm workers. One holds its grant, but for the CPUs, from one call to the next.

Its node reports a call's end as it does one that housekeeping follows. So the attempt keeps the
grant until it is `Cleaned`, which is when the next call takes the worker over, or when the worker
is gone. So the ledger and the audit treat it as any other grant.
"""

from collections.abc import Callable

from msgspec import structs

from sexton.core import lanes, ledger, shared
from sexton.core.state import Bucket, ClusterState, Lane, LaneKey, NodeState
from sexton.model import resources
from sexton.model.resources import Requirements, Resources

# A worker makes way once it has been idle, and a job blocked, for so long.
YIELD_AFTER_S = 0.2
# A busy one goes on past a blocked job for twice as long as it took to start, within these bounds.
MIN_PATIENCE_S, MAX_PATIENCE_S = 1.0, 60.0


def open_lane(cluster: ClusterState, node: NodeState, lane_key: LaneKey) -> Lane:
    lane = Lane(cluster.last_attempt + 1, node, lane_key, is_reserved=True, opened_at=cluster.now)
    cluster.warm_lanes.setdefault(lane_key, {})[lane] = None
    return lane


def is_overdue(cluster: ClusterState, lane: Lane, blocked: Bucket) -> bool:
    """The blocked job has let this worker's calls go first for long enough."""
    patience_s = min(max(MIN_PATIENCE_S, 2 * (lane.start_s or 0)), MAX_PATIENCE_S)
    return cluster.now >= blocked.blocked_at + patience_s


def take_idle(cluster: ClusterState, lane: Lane, need: Requirements) -> bool:
    """Gives an idle worker its CPUs back, if they are free."""
    holder, node = lane.attempts[0], lane.node
    if lane.idle_at is None or node.owes_cpus or node.free.cpus < need.cpus:
        return False
    lane.idle_at = None
    ledger.shift(holder, need)
    ledger.refresh(cluster, node)
    cluster.unsaved.attempts[holder.id] = holder
    return True


def has_room(cluster: ClusterState, lane: Lane, lane_key: LaneKey) -> bool:
    """Behind a call that runs. Hooks need to know which call is a worker's last."""
    is_held = lane.is_paused or lane.node.owes_cpus or lane.node.info.hooks
    is_running = lane.idle_at is None and lane.start_s is not None
    return is_running and not is_held and lanes.has_room(cluster, lane, lane_key)


def review(cluster: ClusterState, lane: Lane) -> None:
    """After an attempt of the lane has finished, or has left it."""
    holder = lane.attempts[0]
    if len(lane.attempts) > 1 or not holder.is_warm or lane.idle_at is not None:
        return
    lane.idle_at = cluster.now
    ledger.shift(holder, structs.replace(holder.need, cpus=0))
    ledger.refresh(cluster, lane.node)
    cluster.record_event("warm", holder)
    if lane.is_paused or not lane.lane_key:
        lanes.end_warm(cluster, lane)


def make_way(
    cluster: ClusterState, blocked: Bucket, could_run: Callable[[NodeState], bool]
) -> None:
    """Ends the fewest idle workers that let the job start. It may have to look again later."""
    if blocked.need.shared:
        _make_way_for_shared(cluster, blocked)
    by_node: dict[NodeState, list[Lane]] = {}
    for lane_key, those in cluster.warm_lanes.items():
        for lane in those if lane_key[2] != blocked.need else ():
            by_node.setdefault(lane.node, []).append(lane)
    need, nodes = structs.replace(blocked.need, cpus=0), list(filter(could_run, by_node))
    if not nodes:
        return
    ending = (each for each in cluster.nodes.values() if each.attempts and could_run(each))
    short = need.nodes - sum(_is_enough(need, each) for each in ending if _is_ending(each))
    for node in nodes:
        supply, chosen = _free_soon(node), []
        if short <= 0 or resources.fits(need, supply):
            continue
        cluster.yields_at = cluster.now + YIELD_AFTER_S
        idle = (each for each in by_node[node] if _may_yield(cluster, each, blocked))
        for lane in sorted(idle, key=lambda each: each.idle_at or 0):
            if _holds_what_lacks(lane, need, supply):
                resources.add(supply, lane.attempts[0].need, lane.attempts[0].devices, 1)
                chosen.append(lane)
        if resources.fits(need, supply):
            short -= 1
            for lane in chosen:
                lanes.end_warm(cluster, lane)


def _make_way_for_shared(cluster: ClusterState, blocked: Bucket) -> None:
    """Those workers may be on any node."""
    need = blocked.need
    staying = [each for each in shared.holders(cluster) if each.lane.lane_key or not each.is_warm]
    others = (each for each in staying if each.need.warm and each.lane.lane_key)
    if shared.fits_beside(cluster, need, staying):
        return
    names, chosen = {name for name, _ in shared.lacking(cluster, need)}, []
    for each in [each for each in others if names.intersection(dict(each.need.shared))]:
        assert each.lane.lane_key
        if each.lane.lane_key[2] != need:
            cluster.yields_at = cluster.now + YIELD_AFTER_S
            if _may_yield(cluster, each.lane, blocked):
                staying.remove(each)
                chosen.append(each.lane)
        if shared.fits_beside(cluster, need, staying):
            for lane in chosen:
                lanes.end_warm(cluster, lane)
            return


def _may_yield(cluster: ClusterState, lane: Lane, blocked: Bucket) -> bool:
    if lane.idle_at is None:
        return False
    since = max(lane.idle_at, blocked.blocked_at)
    return cluster.now >= since + YIELD_AFTER_S or is_overdue(cluster, lane, blocked)


def _holds_what_lacks(lane: Lane, need: Requirements, supply: Resources) -> bool:
    held = lane.attempts[0].need
    if held.gpus and need.gpus and not resources.choose_devices(need, supply):
        return True
    if held.pinned and need.pinned > supply.cores * supply.threads:
        return True
    return any(
        supply.counts.get(name, 0) < n and name in dict(held.counts) for name, n in need.counts
    )


def _is_ending(node: NodeState) -> bool:
    return any(each.is_warm and not each.lane.lane_key for each in node.attempts.values())


def _is_enough(need: Requirements, node: NodeState) -> bool:
    return resources.fits(need, _free_soon(node))


def _free_soon(node: NodeState) -> Resources:
    """With what the workers hold that have been told to end."""
    supply = resources.copy(node.free)
    for each in node.attempts.values():
        if each.is_warm and each.granted and not each.lane.lane_key:
            resources.add(supply, each.need, each.devices, 1)
    return supply
