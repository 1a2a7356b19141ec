"""A grant's life once its attempt is over: housekeeping, then release, node by node."""

from sexton.core import lanes, ledger, warm
from sexton.core.events import HousekeepingKilled
from sexton.core.state import Attempt, ClusterState, Gang, NodeState
from sexton.model.records import DrainedBy
from sexton.protocol.agent import Cleaned, StopHousekeeping


def on_cleaned(cluster: ClusterState, event: Cleaned) -> None:
    attempt = cluster.attempts.get(event.attempt)
    if attempt and attempt.phase == "housekeeping":
        if event.error or not (attempt.is_warm and len(attempt.lane.attempts) > 1):
            detail = {"error": event.error} if event.error else None
            cluster.record_event("cleaned", attempt, detail)
        if event.error:
            why = f"after job {attempt.job_id}, {event.error}"
            drain(cluster, attempt.lane.node, "housekeeping", why)
        finish_housekeeping(cluster, attempt)


def on_housekeeping_killed(cluster: ClusterState, event: HousekeepingKilled) -> None:
    attempt = cluster.attempts.get(event.attempt)
    if attempt and attempt.phase == "housekeeping":
        cluster.record_event("kill_housekeeping", attempt)
        cluster.send(attempt.lane.node, StopHousekeeping(attempt.id))


def drain(cluster: ClusterState, node: NodeState, by: DrainedBy, reason: str) -> None:
    """The first reason stays."""
    if node.drain is None:
        node.drain, node.drained_by = reason, by
        cluster.record_node_event("drain", node, {"reason": reason})
        ledger.refresh(cluster, node)


def finish_housekeeping(cluster: ClusterState, attempt: Attempt) -> None:
    """The attempt's node has nothing more to do for it."""
    attempt.phase = "clean"
    node = attempt.lane.node
    if node.stuck and node.stuck.pop(attempt.id, None) is not None:
        ledger.refresh(cluster, node)
    if attempt.gang:
        cluster.unsaved.attempts[attempt.id] = attempt
        review(cluster, attempt.gang)
    else:
        _release(cluster, attempt, final=True)
        del cluster.attempts[attempt.id]


def review(cluster: ClusterState, gang: Gang) -> None:
    """Releases a gang's clean nodes, unless they are to wait for the others."""
    clean = [rank for rank in gang.ranks if rank.phase == "clean"]
    pending = [rank for rank in gang.ranks if rank.phase in ("running", "housekeeping")]
    if clean and gang.release_at is None:
        gang.release_at = cluster.now + cluster.release_after_s
    may_wait = gang.release_at is not None and cluster.now < gang.release_at
    if may_wait and any(rank.lane.node.presence == "connected" for rank in pending):
        cluster.held_gangs[gang.id] = gang
        clean = [rank for rank in clean if rank.lane.node.presence in ("lost", "left")]
    else:
        cluster.held_gangs.pop(gang.id, None)
    for rank in clean:
        _release(cluster, rank, final=not pending and rank is clean[-1])
    if clean and not pending:
        for rank in gang.ranks:
            if rank.granted:
                cluster.record_event("bug", rank, {"error": "still held after the final release"})
                _release(cluster, rank, final=False)
            del cluster.attempts[rank.id]
            cluster.unsaved.attempts[rank.id] = rank
        gang.ranks.clear()  # the collector does not look into attempts, so no cycle may stay


def _release(cluster: ClusterState, attempt: Attempt, *, final: bool) -> None:
    """Takes the attempt out of its lane, and lets the next one move up."""
    lane = attempt.lane
    attempt.phase = "released"
    cluster.unsaved.attempts[attempt.id] = attempt
    lane.node.attempts.pop(attempt.id, None)
    if attempt in lane.attempts:
        lane.attempts.remove(attempt)
        lane.exited -= attempt.exited
        lane.extra -= attempt.count - 1
    if attempt.granted:
        ledger.release(cluster, attempt, final=final)
        if lane.attempts:
            ledger.grant(cluster, lane.attempts[0])
    if attempt.need.warm:
        (warm.review if lane.attempts else lanes.end_warm)(cluster, lane)
    elif lane.attempts:
        lanes.mark_refillable(cluster, lane)
    else:
        lanes.close(cluster, lane)
    if lane.node.resized:
        ledger.refresh(cluster, lane.node)
