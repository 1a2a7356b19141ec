"""Whether a private pool waits in vain. Its client may have nobody else to tell it."""

from collections.abc import Iterator

from sexton.core import autoscale, explain, pilots, prospects, queues
from sexton.core.state import ClusterState, NodeState
from sexton.model.pilots import PilotRecord
from sexton.model.resources import Requirements
from sexton.protocol.client import Stalled


def _may_grow(cluster: ClusterState) -> bool:
    return any(
        autoscale.demand(cluster, pilot)[0] > 0
        if pilot.request.auto
        else pilot.stop_mode
        or (_may_help(cluster) if pilots.nodes_to_come(pilot) else not _has_agent(cluster, pilot))
        for pilot in cluster.live_pilots.values()
    )


def _may_help(cluster: ClusterState) -> bool:
    """Nobody should wait in an engine's queue for nodes that are known to be of no use."""
    return not all(prospects.why_never(cluster, need) for need in _unschedulable(cluster))


def _unschedulable(cluster: ClusterState) -> Iterator[Requirements]:
    return (bucket.need for bucket in cluster.unschedulable if queues.has_jobs(cluster, bucket))


def _has_agent(cluster: ClusterState, pilot: PilotRecord) -> bool:
    """If not, the engine is about to say why."""
    return not all(map(_is_leaving, pilots.nodes_of(cluster, pilot)))


def _is_leaving(node: NodeState) -> bool:
    return node.presence != "connected" or node.leaving


def find(cluster: ClusterState) -> Stalled:
    is_busy = any(not each.is_warm for each in cluster.attempts.values())
    if is_busy or cluster.bucket_heap or _may_grow(cluster):
        return Stalled("")
    if any(node.local and _is_leaving(node) for node in cluster.nodes.values()):
        return Stalled("")  # its agent is being replaced
    reasons = (explain.why_unschedulable(cluster, need) for need in _unschedulable(cluster))
    why = next(filter(None, reasons), "")
    asked = [pilot for pilot in cluster.pilots.values() if pilot.parent is None]
    if not why or not asked:
        return Stalled(why)
    last = next((pilot for pilot in reversed(asked) if pilot.state == "failed"), asked[-1])
    if last.state in ("pending", "running"):
        unfit = autoscale.demand(cluster, last)[1] if last.request.auto else ""
        return Stalled(f"waits that no such pilot could run: {unfit}" if unfit else why)
    never_ran = last.state == "failed" and not last.joined
    ended = "failed" if last.state == "failed" else f"is {last.state}"
    return Stalled(f"has nowhere to run, as pilot {last.id} {ended}: {last.reason}", never_ran)
