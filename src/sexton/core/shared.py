"""Resources of the whole service, such as licences. A job holds them once, on any number of nodes.

Only the ledger changes what is free.
"""

from collections.abc import Iterable

from sexton.core.state import Attempt, Bucket, ClusterState
from sexton.model import resources
from sexton.model.resources import Requirements


def free(cluster: ClusterState, name: str) -> int:
    return cluster.shared.get(name, 0) - cluster.shared_held[name]


def lacking(cluster: ClusterState, need: Requirements) -> list[tuple[str, int]]:
    return [(name, amount) for name, amount in need.shared if amount > free(cluster, name)]


def why_never(cluster: ClusterState, need: Requirements) -> str | None:
    for name, amount in need.shared:
        if amount > (total := cluster.shared[name]):
            has = resources.show_amount_of(name, total)
            return f"needs {resources.describe_amount(name, amount)}, but there are only {has}"
    return None


def holders(cluster: ClusterState) -> list[Attempt]:
    """One attempt for each job that holds some."""
    return list({each.shown_id: each for each in cluster.shared_holders.values()}.values())


def fits_beside(cluster: ClusterState, need: Requirements, those: Iterable[Attempt]) -> bool:
    """Whether the job would get its amounts if only those attempts held theirs."""
    left = {name: cluster.shared[name] - amount for name, amount in need.shared}
    for each in those:
        for name, amount in each.need.shared:
            if name in left:
                left[name] -= amount
    return min(left.values(), default=0) >= 0


def is_clear(cluster: ClusterState, blocked: Bucket) -> bool:
    """The job would get its amounts, but for those that overtook it."""
    if not blocked.need.shared:
        return True
    older = (each for each in holders(cluster) if each.id <= blocked.last_older_attempt)
    return fits_beside(cluster, blocked.need, older)


def takes_from(cluster: ClusterState, later: Requirements, blocked: Requirements) -> bool:
    """Whether the later job would take more than there is to spare."""
    wanted = dict(blocked.shared)
    return any(
        name in wanted and free(cluster, name) - n < wanted[name] for name, n in later.shared
    )


def view(cluster: ClusterState) -> dict[str, dict[str, float]]:
    return {
        name: {"total": resources.number(total), "free": resources.number(free(cluster, name))}
        for name, total in cluster.shared.items()
    }
