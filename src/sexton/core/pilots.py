"""A pilot's life.

    pending ─► running ─► stopping ─► done | killed | failed

To cancel is to ask its agents to leave, and never turns into a kill. A pilot is final only when its
engine says that the allocation is gone. What to tell the engine follows from the state alone, so a
controller that starts anew simply goes on.
"""

from typing import Any, NamedTuple

from sexton.core import events, nodes
from sexton.core.state import ClusterState, NodeState
from sexton.model.pilots import FINAL_PILOT, PilotRecord, PilotState, PilotStopMode
from sexton.model.records import EventRecord
from sexton.protocol.agent import Leave

# Older ones are dropped, with their nodes. Their events stay.
MAX_FINAL = 200
_SEVERITY = (None, "drain", "cancel", "kill")
# A node counts as silent once it has not been heard for this share of its lease.
_SILENT_SHARE = 1 / 3


class Silence(NamedTuple):
    in_s: float  # until a node counts as silent; negative if it does
    after_s: float  # how long that takes from its last word


def record(
    cluster: ClusterState, pilot: PilotRecord, kind: str | None = None, **detail: Any
) -> None:
    cluster.unsaved.pilots[pilot.id] = pilot
    if kind:
        cluster.log(EventRecord(kind, detail={"pilot": pilot.id} | detail))


def set_state(cluster: ClusterState, pilot: PilotRecord, state: PilotState, reason: str) -> None:
    assert pilot.state not in FINAL_PILOT
    if state != pilot.state:
        record(cluster, pilot, "pilot", state=state, reason=reason)
    elif reason != pilot.reason:
        record(cluster, pilot)
    pilot.state, pilot.reason = state, reason
    if state in FINAL_PILOT:
        del cluster.live_pilots[pilot.id]
        _prune(cluster, pilot)


def _prune(cluster: ClusterState, just_ended: PilotRecord) -> None:
    """Drops nothing that may yet be looked up. What must stay goes when a later pilot ends.

    A node that changed in this batch may have effects to come, such as the end of its connection.
    A rank that is released has left its node's attempts, but its record still names the node.
    """
    final = [pilot for pilot in cluster.pilots.values() if pilot.state in FINAL_PILOT]
    if len(final) <= MAX_FINAL:
        return
    in_use = {each.lane.node.name for each in cluster.attempts.values()} | {*cluster.unsaved.nodes}
    in_use |= {node.name for node in cluster.nodes.values() if node.is_present}
    kept = {just_ended.id, *(n.info.pilot for n in cluster.nodes.values() if n.name in in_use)}
    # The newest stays too, as the next id follows from it.
    for pilot in [each for each in final[:-1] if each.id not in kept][: len(final) - MAX_FINAL]:
        del cluster.pilots[pilot.id]
        record(cluster, pilot)
    for node in list(cluster.nodes.values()):
        if node.info.pilot and node.info.pilot not in cluster.pilots and node.name not in in_use:
            cluster.unsaved.nodes[node.name] = cluster.nodes.pop(node.name)


def view(pilot: PilotRecord) -> dict[str, Any]:
    request = pilot.request
    return {
        "id": pilot.id,
        "engine": request.engine,
        "engine_id": pilot.engine_id,
        "state": pilot.state,
        "reason": pilot.reason or None,
        "nodes": request.nodes,
        "joined": pilot.joined,
        "auto": request.auto,
        "parent": pilot.parent,
    }


def nodes_of(cluster: ClusterState, pilot: PilotRecord) -> list[NodeState]:
    return [node for node in cluster.nodes.values() if node.info.pilot == pilot.id]


def silences(cluster: ClusterState, engine: str) -> dict[int, Silence]:
    """For each of an engine's pilots, that of the node which comes first."""
    found: dict[int, Silence] = {}
    for node in cluster.nodes.values():
        pilot = cluster.live_pilots.get(node.info.pilot or 0)
        if pilot and pilot.request.engine == engine and node.lease_s and node.is_present:
            after_s = node.lease_s * _SILENT_SHARE
            silence = Silence(after_s - nodes.silent_s(cluster, node), after_s)
            found[pilot.id] = min(silence, found.get(pilot.id, silence))
    return found


def nodes_to_come(pilot: PilotRecord) -> int:
    """Of a live pilot that is no automatic request."""
    return 0 if pilot.stop_mode else max(0, pilot.request.nodes - pilot.joined)


def children(cluster: ClusterState, pilot: PilotRecord) -> list[PilotRecord]:
    return [each for each in cluster.live_pilots.values() if each.parent == pilot.id]


def add(cluster: ClusterState, pilot: PilotRecord) -> None:
    cluster.pilots[pilot.id] = cluster.live_pilots[pilot.id] = pilot
    record(cluster, pilot, "pilot", state="pending", engine=pilot.request.engine)


def next_id(cluster: ClusterState) -> int:
    return max(cluster.pilots, default=0) + 1


def on_added(cluster: ClusterState, event: events.PilotAdded) -> None:
    add(cluster, PilotRecord(next_id(cluster), event.request, event.owner))


def on_submitted(cluster: ClusterState, event: events.PilotSubmitted) -> None:
    """Committed before the engine is called, so that a crash cannot lose an allocation."""
    pilot = cluster.pilots[event.pilot]
    pilot.submitted, pilot.address = True, event.address
    record(cluster, pilot)


def on_refused(cluster: ClusterState, event: events.PilotRefused) -> None:
    if not (pilot := cluster.live_pilots.get(event.pilot)):
        return
    if pilot.stop_mode or not event.temporary:
        _end(cluster, pilot, event.why, certain=True)
        return
    pilot.submitted = False
    pilot.refusals += 1
    record(cluster, pilot)
    set_state(cluster, pilot, "pending", f"trying again: {event.why}")


def on_stop_requested(cluster: ClusterState, event: events.PilotStopRequested) -> None:
    for pilot_id in event.pilots:
        if pilot := cluster.live_pilots.get(pilot_id):
            stop(cluster, pilot, event.stop_mode, "kill" if event.stop_mode == "kill" else "cancel")


def stop(cluster: ClusterState, pilot: PilotRecord, stop_mode: PilotStopMode, why: str) -> None:
    if _SEVERITY.index(stop_mode) <= _SEVERITY.index(pilot.stop_mode):
        return
    keeps_reason = pilot.stop_mode is not None and (stop_mode != "kill" or pilot.unstartable)
    pilot.stop_mode = stop_mode
    record(cluster, pilot, f"{stop_mode}_pilot")
    set_state(cluster, pilot, "stopping", pilot.reason if keeps_reason else why)
    for node in nodes_of(cluster, pilot):
        _send_leave(cluster, node, stop_mode, f"its pilot was stopped ({pilot.reason})")
    for child in children(cluster, pilot):
        stop(cluster, child, stop_mode, why)
    if pilot.id in cluster.live_pilots and not (pilot.submitted or children(cluster, pilot)):
        _end(cluster, pilot, "", certain=True)


def _send_leave(cluster: ClusterState, node: NodeState, stop_mode: PilotStopMode, why: str) -> None:
    if node.is_present:
        nodes.on_leaving(cluster, events.NodeLeaving(node.name, why))
        cluster.send(node, Leave(stop_mode))


def on_node_joined(cluster: ClusterState, event: events.NodeJoined) -> None:
    is_new = event.join.info.name not in cluster.nodes
    nodes.on_joined(cluster, event)
    node = cluster.nodes[event.join.info.name]
    node.info.pilot = event.join.info.pilot
    if node.info.pilot is None:
        return
    pilot = cluster.live_pilots.get(node.info.pilot)
    stop_mode = pilot.stop_mode if pilot else "kill"  # an allocation that was given up on
    if pilot and is_new:
        pilot.joined += 1
        pilot.refusals = 0  # the engine took it, even if its answer was lost
        record(cluster, pilot)
    if stop_mode:
        _send_leave(cluster, node, stop_mode, "its pilot was stopped")
    elif pilot:
        set_state(cluster, pilot, "running", "")


def on_node_leaving(cluster: ClusterState, event: events.NodeLeaving) -> None:
    node = cluster.nodes[event.name]
    pilot = cluster.live_pilots.get(node.info.pilot or 0)
    if not (pilot and pilot.stop_mode and node.leaving):
        nodes.on_leaving(cluster, event)
    if pilot and event.is_time_up:
        pilot.ran_out |= pilot.stop_mode is None
        stop(cluster, pilot, "cancel", "time limit")


def on_polled(cluster: ClusterState, event: events.PilotPolled) -> None:
    pilot, polled = cluster.live_pilots.get(event.pilot), event.polled
    if pilot is None:
        return
    if polled.engine_id and pilot.engine_id is None:
        pilot.engine_id, pilot.refusals = polled.engine_id, 0
        record(cluster, pilot, "allocation", engine_id=pilot.engine_id)
    if polled.state != "unknown" and pilot.suspended != (polled.state == "suspended"):
        pilot.suspended = not pilot.suspended
        record(cluster, pilot)
        if pilot.state == "running":
            set_state(cluster, pilot, "running", polled.words if pilot.suspended else "")
    if polled.state == "gone":
        pilot.blameless = polled.temporary
        _end(cluster, pilot, polled.words, certain=polled.certain)
    elif polled.state == "hopeless" and not pilot.stop_mode:
        pilot.unstartable = True
        why = polled.words if polled.ended else f"it can never be granted: {polled.words}"
        stop(cluster, pilot, "drain", why)
    elif pilot.state == "pending":
        set_state(cluster, pilot, "pending", polled.words)


def _end(cluster: ClusterState, pilot: PilotRecord, detail: str, *, certain: bool) -> None:
    """A node that is merely out of touch keeps its attempts until its lease has run out."""
    for node in nodes_of(cluster, pilot):
        pilot.worked |= node.grants > 0
        if node.is_present or node.attempts:
            why = f"its pilot ended{': ' * bool(detail)}{detail}"
            if certain or not node.attempts:
                nodes.on_gone(cluster, events.NodeGone(node.name, False, why, presume_lost=True))
    if pilot.stop_mode is None or pilot.unstartable:
        set_state(cluster, pilot, "failed", pilot.reason if pilot.unstartable else detail)
    else:
        set_state(cluster, pilot, "killed" if pilot.stop_mode == "kill" else "done", pilot.reason)
    if parent := cluster.live_pilots.get(pilot.parent or 0):
        cluster.ended_children.append(pilot)
        if parent.stop_mode and not children(cluster, parent):
            _end(cluster, parent, "", certain=True)
