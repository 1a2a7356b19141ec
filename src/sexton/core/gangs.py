"""Jobs on several nodes: which nodes go together, and which rank's end is the job's."""

from collections.abc import Iterable

from sexton.core.state import Attempt, ClusterState, Gang, NodeState
from sexton.model.jobs import Reason
from sexton.model.resources import Requirements

# A launcher on the first node ends in these ways when something has gone wrong on another.
_OF_A_LAUNCHER = ("exit", "signal")


def largest_set(nodes: Iterable[NodeState], most: int) -> list[NodeState]:
    """Up to `most` nodes of one pilot. The nodes that belong to none go together too."""
    by_pilot: dict[int | None, list[NodeState]] = {}
    for node in nodes:
        those = by_pilot.setdefault(node.info.pilot, [])
        those.append(node)
        if len(those) == most:
            return those
    return max(by_pilot.values(), key=len, default=[])


def may_span_pilots(
    cluster: ClusterState, need: Requirements, capable: Iterable[NodeState]
) -> bool:
    """Only a job that starts on each node may, and only if no one pilot would do."""
    joining = (each for each in cluster.live_pilots.values() if each.state == "running")
    return not (
        need.one_pilot
        or len(largest_set(capable, need.nodes)) == need.nodes
        or any(each.joined < each.request.nodes >= need.nodes for each in joining if each.joined)
    )


def launch_peer(sender: Attempt, rank: int) -> Attempt | None:
    """The first rank may speak to the others, and they to the first."""
    gang, job = sender.gang, sender.job
    if not (gang and job and job.options.starts_once and rank < len(gang.ranks)):
        return None
    is_allowed = (sender is gang.ranks[0]) != (rank == 0)
    return gang.ranks[rank] if is_allowed and gang.ranks[rank].phase == "running" else None


def is_decided(gang: Gang) -> bool:
    return any(rank.decides for rank in gang.ranks)


def reason_of(rank: Attempt) -> Reason | None:
    assert rank.outcome
    return rank.cause or rank.outcome.reason


def deciding_rank(gang: Gang, starts_once: bool) -> Attempt:
    """The first to fail. But a launcher may notice another node's failure before we hear of it."""
    first = next((rank for rank in gang.ranks if rank.decides), gang.ranks[0])
    if starts_once and first is gang.ranks[0] and reason_of(first) in _OF_A_LAUNCHER:
        for rank in gang.ranks[1:]:
            assert rank.outcome
            if rank.cause == "cancel" and rank.outcome.reason in ("exception", "lost"):
                rank.cause = None
            if reason_of(rank) not in (None, "cancel", *_OF_A_LAUNCHER):
                return rank
    return first
