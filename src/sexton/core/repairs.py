"""What an audit may set right. Each is an ordinary event, and is in the journal like any other."""

from sexton.core import attempts, grants, groups, ledger, shared
from sexton.core.events import (
    AttemptReclaimed,
    EventLogged,
    GroupRecounted,
    NodeRecounted,
    SharedRecounted,
)
from sexton.core.state import ClusterState
from sexton.model import resources
from sexton.model.jobs import FINAL
from sexton.model.records import EventRecord


def on_event_logged(cluster: ClusterState, event: EventLogged) -> None:
    cluster.log(event.entry)


def on_recounted(cluster: ClusterState, event: NodeRecounted) -> None:
    node = cluster.nodes[event.name]
    node.attempts = {key: each for key, each in node.attempts.items() if key in cluster.attempts}
    node.free = resources.copy(node.total)
    for attempt in node.attempts.values():
        if attempt.granted or attempt is attempt.lane.attempts[0]:
            attempt.granted = False
            ledger.hold(cluster, attempt)
    ledger.recount_shared(cluster)
    cluster.record_node_event("recount", node, {"free": resources.show(node.free), "by": "audit"})
    ledger.refresh(cluster, node)


def on_shared_recounted(cluster: ClusterState, _: SharedRecounted) -> None:
    ledger.recount_shared(cluster)
    cluster.log(EventRecord("recount", detail={"shared": shared.view(cluster), "by": "audit"}))


def on_group_recounted(cluster: ClusterState, event: GroupRecounted) -> None:
    group = groups.load(cluster, event.group)
    group.counts |= event.counts
    group.live = sum(count for state, count in group.counts.items() if state not in FINAL)
    group.placed = group.placed if event.placed is None else event.placed
    cluster.log(EventRecord("recount", detail={"group": group.record.name, "by": "audit"}))


def on_reclaimed(cluster: ClusterState, event: AttemptReclaimed) -> None:
    attempt = cluster.attempts.get(event.attempt)
    if attempt is None or attempt.phase not in ("running", "housekeeping"):
        return
    if attempt.phase == "running" and attempt.job_id in cluster.jobs:
        attempts.lose(cluster, attempt, "an audit found that its node knew nothing of it")
    else:
        grants.finish_housekeeping(cluster, attempt)
