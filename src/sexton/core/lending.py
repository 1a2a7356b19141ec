"""A job that waits for its children lends its CPUs, and has the first claim to take them back.

While they are lent they are no part of its need, so every sum in the ledger stays exact.
"""

from msgspec import structs

from sexton.core import lanes, ledger
from sexton.core.events import LendRequested
from sexton.core.state import Attempt, ClusterState, NodeState


def lender(cluster: ClusterState, attempt_id: int) -> Attempt | None:
    """A method call lends the CPUs of its actor."""
    attempt = cluster.attempts.get(attempt_id)
    actor = attempt and attempt.job and cluster.actors.get(attempt.job.options.actor)
    return actor.serving if actor else attempt


def on_lend_requested(cluster: ClusterState, event: LendRequested) -> None:
    attempt = lender(cluster, event.attempt)
    if attempt and attempt.phase == "running" and attempt.lending != event.lending:
        attempt.lending = event.lending
        lanes.close(cluster, attempt.lane)
        cluster.unsaved.attempts[attempt.id] = attempt
        cluster.lenders[attempt.id] = attempt


def rebalance(cluster: ClusterState) -> None:
    """Follows every event, for as long as CPUs are yet to be lent or taken back."""
    short: set[NodeState] = set()
    nodes = {attempt.lane.node for attempt in cluster.lenders.values()}
    for attempt in sorted(cluster.lenders.values(), key=lambda each: not each.lending):
        node = attempt.lane.node
        if attempt.phase != "running" or attempt.lending == bool(attempt.lent):
            del cluster.lenders[attempt.id]
        elif attempt.lending:
            # What is queued behind it would be granted these CPUs at its end, so that goes first.
            if attempt.granted and len(attempt.lane.attempts) == 1:
                _shift(cluster, attempt, "lend", -attempt.need.cpus)
        elif node not in short and node.free.cpus >= attempt.lent:
            _shift(cluster, attempt, "reclaim", attempt.lent)
        elif attempt.lent <= node.total.cpus - _held_by_actors(node):
            short.add(node)
        else:  # the node has shrunk below it, or actors will keep them, so it goes on without them
            attempt.lending = True
    for node in nodes:
        if (node in short) != node.owes_cpus:
            node.owes_cpus = node in short
            for each in node.attempts.values():
                if not each.lane.is_reserved:
                    lanes.close(cluster, each.lane)
        ledger.refresh(cluster, node)


def _held_by_actors(node: NodeState) -> int:
    lives = (each for each in node.attempts.values() if each.job and each.job.options.is_actor)
    return sum(each.need.cpus for each in lives if each.granted)


def _shift(cluster: ClusterState, attempt: Attempt, kind: str, cpus: int) -> None:
    ledger.shift(attempt, structs.replace(attempt.need, cpus=attempt.need.cpus + cpus))
    attempt.lent -= cpus
    cluster.record_event(kind, attempt)
    del cluster.lenders[attempt.id]
