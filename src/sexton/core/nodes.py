"""Nodes come, fall silent, return and leave.

On every connection the two sides reconcile. An agent records an attempt in its spool before it
starts it, and keeps it until its end is acknowledged. So an attempt that an unbroken spool does not
hold never began, unless the journal has its start. One that a new spool does not hold is lost.
"""

from msgspec import structs

from sexton.core import attempts, call_ranges, events, grants, lanes, ledger
from sexton.core.state import Attempt, ClusterState, NodeState
from sexton.model import resources
from sexton.model.groups import merged
from sexton.model.records import EventRecord
from sexton.protocol.agent import Join, Refuse, Returned, StopAttempt, StopMode

# No more than this is counted from one tick to the next. The rest, the controller was frozen.
_MAX_STEP_S = 2.0
_MAX_TICK_S = 1.0
# While so many nodes come back in a tick after a restart, the rest may be in line behind them.
_CROWD = 20
_AMOUNTS = ("cpus", "gpus", "counts", "cores", "threads")  # of a NodeInfo


def tick_s(cluster: ClusterState) -> float | None:
    """How soon a `Tick` is due, if one is."""
    leases = [cluster.shortest_lease_s / 10] if cluster.shortest_lease_s else []
    holds = [(gang.release_at or 0) - cluster.now for gang in cluster.held_gangs.values()]
    holds += [] if cluster.yields_at is None else [cluster.yields_at - cluster.now]
    return max(0, min([_MAX_TICK_S, *leases, *holds])) if leases or holds else None


def _leased(node: NodeState) -> bool:
    return node.is_present or bool(node.attempts)


def _is_awaited(node: NodeState) -> bool:
    """It was there before this controller started, and is yet to come back."""
    return node.presence == "away" and not node.opened_at


def find_shortest_lease(cluster: ClusterState) -> None:
    leases = (node.lease_s for node in cluster.nodes.values() if node.lease_s and _leased(node))
    cluster.shortest_lease_s = min(leases, default=None)


def _awake_s(cluster: ClusterState) -> float:
    return cluster.awake_s + min(cluster.now - cluster.ticked_at, _MAX_STEP_S)


def silent_s(cluster: ClusterState, node: NodeState) -> float:
    return max(0.0, _awake_s(cluster) - node.heard_at)


def refusal(cluster: ClusterState, join: Join) -> Refuse | None:
    """A name belongs to one spool for as long as attempts may run under it."""
    node = cluster.nodes.get(join.info.name)
    if node is None or node.info.agent.spool in (join.info.agent.spool, join.replaces):
        return None
    holder = node.info.agent
    who = f"the name {node.name} belongs to the agent with pid {holder.pid} on {holder.machine[0]}"
    if node.presence == "connected":
        return Refuse(f"{who}; choose another with --name", holder)
    return Refuse(f"{who} until its lease ends", holder, True) if node.attempts else None


def is_overtaken(cluster: ClusterState, join: Join, opened_at: float) -> bool:
    """A network that recovers may deliver a join that its agent has given up, after a later one.

    It would pass for proof that what was assigned since never began. An agent speaks only once it
    is greeted, so its connections are accepted in the order of its joins.
    """
    node = cluster.nodes.get(join.info.name)
    return node is not None and opened_at < node.opened_at


def on_joined(cluster: ClusterState, event: events.NodeJoined) -> None:
    info, holds = event.join.info, set(event.join.holds)
    node = cluster.nodes.get(info.name)
    if node is None:
        node = NodeState(info.name, info, resources.offered(info), resources.offered(info))
        cluster.nodes[node.name] = node
    elif _is_awaited(node):
        cluster.returns += 1
    was = node.info
    if all(getattr(was, name) == getattr(info, name) for name in _AMOUNTS):
        node.info, node.resized = info, None
    else:
        node.info = structs.replace(info, **{name: getattr(was, name) for name in _AMOUNTS})
        node.resized = info
    # Until it hears of a shorter lease, its keepers go by the one before.
    excess_s = (node.lease_s or 0) - (event.lease_s or 0) if node.attempts else 0
    node.heard_at = max(_awake_s(cluster), node.heard_at + excess_s)
    node.lease_s, node.local = event.lease_s, event.lease_s is None
    if node.lease_s:
        cluster.shortest_lease_s = min(node.lease_s, cluster.shortest_lease_s or node.lease_s)
    node.opened_at, node.leaving = event.opened_at, event.join.leaving
    node.note, node.shortage = node.note if node.leaving else "", ""
    node.ends_at = None if event.join.left_s is None else cluster.now + event.join.left_s
    node.grace_s = event.join.grace_s
    detail = {"pid": info.agent.pid, "host": info.agent.machine[0]}
    cluster.record_node_event("join", node, detail | {"total": resources.show(node.total)})

    for each in [each for each in node.attempts.values() if each.count > 1]:
        own = range(each.id, each.id + each.count)
        for first, last in merged((n, n) for n in own if n in holds):
            call_ranges.isolate_attempts(cluster, node, first, last)
    unknown = [each for each in node.attempts.values() if each.id not in holds]
    if was.agent.spool == info.agent.spool:
        # Only the agent that reported a start can know that it took the attempt back after all.
        is_same = was.agent == info.agent
        never_began = [each.id for each in unknown if is_same or not each.began]
        attempts.on_returned(cluster, Returned(never_began))
    _lose_all(cluster, unknown, f"node {node.name} came back with no record of it")
    for attempt in node.attempts.values():
        if attempt.phase == "running" and (stop_mode := _stop_mode(attempt)):
            cluster.send(node, StopAttempt(attempt.id, stop_mode, attempt.count))
        elif attempt.is_warm:
            lanes.end_warm(cluster, attempt.lane)
    node.presumed_lost = {each: job for each, job in node.presumed_lost.items() if each in holds}
    for each in node.attempts.values():
        holds.difference_update(range(each.id, each.id + each.count))
    for attempt_id in sorted(holds):
        node.presumed_lost.setdefault(attempt_id, 0)
        cluster.send(node, StopAttempt(attempt_id, "kill"))
    node.presence = "connected"
    ledger.refresh(cluster, node)


def _stop_mode(attempt: Attempt) -> StopMode | None:
    if attempt.killed:
        return "kill"
    if attempt.stopped_by or attempt.cause == "cancel":
        return "cancel"
    return "withdraw" if attempt.withdrawn else None


def on_ended_after_loss(cluster: ClusterState, event: events.EndedAfterLoss) -> None:
    node = cluster.nodes[event.name]
    if job_id := node.presumed_lost.pop(event.attempt, 0):
        cluster.log(EventRecord("late", job_id, event.attempt, node.name))
    cluster.unsaved.nodes[node.name] = node
    ledger.refresh(cluster, node)


def _lose_all(cluster: ClusterState, those: list[Attempt], why: str) -> None:
    for attempt in sorted(those, key=lambda each: -each.id):
        if attempt.phase == "running":
            attempts.lose(cluster, attempt, why)
        elif attempt.phase == "housekeeping":
            grants.finish_housekeeping(cluster, attempt)
        elif attempt.phase == "clean" and attempt.gang:
            grants.review(cluster, attempt.gang)


def on_resized(cluster: ClusterState, event: events.NodeResized) -> None:
    node = cluster.nodes[event.name]
    node.resized = structs.replace(node.resized or node.info, cpus=event.cpus)
    ledger.refresh(cluster, node)


def on_short(cluster: ClusterState, event: events.NodeShort) -> None:
    node = cluster.nodes[event.name]
    if event.why and not node.shortage:
        cluster.record_node_event("shortage", node, {"reason": event.why})
    node.shortage = event.why


def on_heard(cluster: ClusterState, event: events.NodeHeard) -> None:
    cluster.nodes[event.name].heard_at = _awake_s(cluster)


def on_away(cluster: ClusterState, event: events.NodeAway) -> None:
    node = cluster.nodes[event.name]
    if node.presence == "connected":
        node.presence = "away"
        cluster.record_node_event("away", node)
        ledger.refresh(cluster, node)
        _review_holds(cluster)


def on_leaving(cluster: ClusterState, event: events.NodeLeaving) -> None:
    node = cluster.nodes[event.name]
    if node.note != event.why:
        cluster.record_node_event("leaving", node, {"reason": event.why})
    node.leaving, node.note = True, event.why
    ledger.refresh(cluster, node)


def on_gone(cluster: ClusterState, event: events.NodeGone) -> None:
    node = cluster.nodes[event.name]
    node.presence = "left" if event.orderly else "lost"
    node.note = event.why or node.note
    cluster.record_node_event(node.presence, node, {"reason": node.note})
    ledger.refresh(cluster, node)
    if event.presume_lost:
        held = [each for each in node.attempts.values() if each.phase != "clean"]
        node.presumed_lost |= {
            each.id + n: each.job_id + n for each in held for n in range(each.count)
        }
        _lose_all(cluster, list(node.attempts.values()), f"node {node.name} was lost: {node.note}")
        cluster.effects.append(events.DisconnectEffect(node.name))
    _review_holds(cluster)


def on_drain_requested(cluster: ClusterState, event: events.DrainRequested) -> None:
    node = cluster.nodes[event.name]
    if event.reason is not None:
        node.drain = None
        grants.drain(cluster, node, "user", event.reason)
    elif node.drain is not None:
        node.drain = node.drained_by = None
        cluster.record_node_event("undrain", node)
        ledger.refresh(cluster, node)


def on_tick(cluster: ClusterState, _: events.Tick) -> None:
    step_s = min(cluster.now - cluster.ticked_at, _MAX_STEP_S)
    # Under a short lease, even that much is too much to count.
    frozen = [node for node in cluster.nodes.values() if node.lease_s and step_s > node.lease_s / 4]
    if cluster.returns >= _CROWD:
        frozen += filter(_is_awaited, cluster.nodes.values())
    cluster.returns = 0
    cluster.awake_s, cluster.ticked_at = cluster.awake_s + step_s, cluster.now
    for node in frozen:
        node.heard_at = max(node.heard_at, min(node.heard_at + step_s, cluster.awake_s))
    suspended = {pilot.id for pilot in cluster.live_pilots.values() if pilot.suspended}
    for node in cluster.nodes.values():
        if suspended and node.info.pilot in suspended:
            node.heard_at = cluster.awake_s
        if node.lease_s and cluster.awake_s - node.heard_at >= node.lease_s and _leased(node):
            why = f"it was silent for its lease of {node.lease_s:g} s"
            on_gone(cluster, events.NodeGone(node.name, False, why, presume_lost=True))
    find_shortest_lease(cluster)
    cluster.yields_at = None  # the next placing sets it again
    _review_holds(cluster)


def _review_holds(cluster: ClusterState) -> None:
    for gang in list(cluster.held_gangs.values()):
        grants.review(cluster, gang)
