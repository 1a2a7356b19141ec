"""A pilot's life.

    pending ─► running ─► stopping ─► done | killed | failed

To cancel is to ask its agents to leave, and never turns into a kill. A pilot is final only when its
engine says that the allocation is gone. What to tell the engine follows from the state alone, so a
controller that starts anew simply goes on.
"""

from typing import Any

from sexton.core import nodes
from sexton.core.events import (
    NodeGone,
    NodeJoined,
    NodeLeaving,
    Order,
    PilotAdded,
    PilotHandedOver,
    PilotRefused,
    PilotSeen,
    PilotStopRequested,
)
from sexton.core.state import Node, World
from sexton.model.pilots import FINAL_PILOT, TIME_UP, Pilot, PilotState, PilotVerb
from sexton.model.records import Entry
from sexton.protocol.agent import Leave

# Older ones are dropped, with their nodes. Their events stay.
MOST_FINAL = 200
_HARSHNESS = (None, "drain", "cancel", "kill")


def tell(world: World, pilot: Pilot, kind: str | None = None, **detail: Any) -> None:
    world.unsaved.pilots[pilot.id] = pilot
    if kind:
        world.unsaved.entries.append(Entry(kind, None, None, None, {"pilot": pilot.id} | detail))


def become(world: World, pilot: Pilot, state: PilotState, reason: str) -> None:
    assert pilot.state not in FINAL_PILOT
    if state != pilot.state:
        tell(world, pilot, "pilot", state=state, reason=reason)
    elif reason != pilot.reason:
        tell(world, pilot)
    pilot.state, pilot.reason = state, reason
    if state in FINAL_PILOT:
        del world.live_pilots[pilot.id]
        _prune(world)


def _prune(world: World) -> None:
    final = [pilot for pilot in world.pilots.values() if pilot.state in FINAL_PILOT]
    for pilot in final[:-MOST_FINAL]:
        if not any(node.attempts for node in nodes_of(world, pilot)):
            del world.pilots[pilot.id]
            tell(world, pilot)
            for node in nodes_of(world, pilot):
                if node.presence in ("lost", "left"):
                    world.unsaved.nodes[node.name] = world.nodes.pop(node.name)


def view(pilot: Pilot) -> dict[str, Any]:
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


def nodes_of(world: World, pilot: Pilot) -> list[Node]:
    return [node for node in world.nodes.values() if node.offer.pilot == pilot.id]


def nodes_to_come(pilot: Pilot) -> int:
    """Of a live pilot that is no automatic request."""
    return 0 if pilot.verb else max(0, pilot.request.nodes - pilot.joined)


def children(world: World, pilot: Pilot) -> list[Pilot]:
    return [each for each in world.live_pilots.values() if each.parent == pilot.id]


def add(world: World, pilot: Pilot) -> None:
    world.pilots[pilot.id] = world.live_pilots[pilot.id] = pilot
    tell(world, pilot, "pilot", state="pending", engine=pilot.request.engine)


def next_id(world: World) -> int:
    return max(world.pilots, default=0) + 1


def on_added(world: World, event: PilotAdded) -> None:
    add(world, Pilot(next_id(world), event.request, event.owner))


def on_handed_over(world: World, event: PilotHandedOver) -> None:
    """Committed before the engine is called, so that a crash cannot lose an allocation."""
    pilot = world.pilots[event.pilot]
    pilot.handed_over, pilot.door = True, event.door
    tell(world, pilot)


def on_refused(world: World, event: PilotRefused) -> None:
    if pilot := world.live_pilots.get(event.pilot):
        _end(world, pilot, event.why, certain=True)


def on_stop_requested(world: World, event: PilotStopRequested) -> None:
    for pilot_id in event.pilots:
        if pilot := world.live_pilots.get(pilot_id):
            stop(world, pilot, event.verb, "kill" if event.verb == "kill" else "cancel")


def stop(world: World, pilot: Pilot, verb: PilotVerb, why: str) -> None:
    if _HARSHNESS.index(verb) <= _HARSHNESS.index(pilot.verb):
        return
    keeps_reason = pilot.verb is not None and (verb != "kill" or pilot.doomed)
    pilot.verb = verb
    tell(world, pilot, f"{verb}_pilot")
    become(world, pilot, "stopping", pilot.reason if keeps_reason else why)
    for node in nodes_of(world, pilot):
        _dismiss(world, node, verb, f"its pilot was stopped ({pilot.reason})")
    for child in children(world, pilot):
        stop(world, child, verb, why)
    if pilot.id in world.live_pilots and not (pilot.handed_over or children(world, pilot)):
        _end(world, pilot, "", certain=True)


def _dismiss(world: World, node: Node, verb: PilotVerb, why: str) -> None:
    if node.presence in ("connected", "away"):
        nodes.on_leaving(world, NodeLeaving(node.name, why))
        world.effects.append(Order(node.name, Leave(verb)))


def on_node_joined(world: World, event: NodeJoined) -> None:
    is_new = event.join.offer.name not in world.nodes
    nodes.on_joined(world, event)
    node = world.nodes[event.join.offer.name]
    node.offer.pilot = event.join.offer.pilot
    if node.offer.pilot is None:
        return
    pilot = world.live_pilots.get(node.offer.pilot)
    verb = pilot.verb if pilot else "kill"  # an allocation that was given up on
    if pilot and is_new:
        pilot.joined += 1
        tell(world, pilot)
    if verb:
        _dismiss(world, node, verb, "its pilot was stopped")
    elif pilot:
        become(world, pilot, "running", "")


def on_node_leaving(world: World, event: NodeLeaving) -> None:
    node = world.nodes[event.name]
    pilot = world.live_pilots.get(node.offer.pilot or 0)
    if not (pilot and pilot.verb and node.leaving):
        nodes.on_leaving(world, event)
    if pilot and event.why == TIME_UP:
        stop(world, pilot, "cancel", "time limit")


def on_seen(world: World, event: PilotSeen) -> None:
    pilot, sighting = world.live_pilots.get(event.pilot), event.sighting
    if pilot is None:
        return
    if sighting.engine_id and pilot.engine_id is None:
        pilot.engine_id = sighting.engine_id
        tell(world, pilot, "allocation", engine_id=pilot.engine_id)
    if sighting.state == "gone":
        _end(world, pilot, sighting.words, certain=sighting.certain)
    elif sighting.state == "hopeless" and not pilot.verb:
        pilot.doomed = True
        why = sighting.words if sighting.ended else f"it can never be granted: {sighting.words}"
        stop(world, pilot, "drain", why)
    elif pilot.state == "pending":
        become(world, pilot, "pending", sighting.words)


def _end(world: World, pilot: Pilot, words: str, *, certain: bool) -> None:
    """A node that is merely out of touch keeps its attempts until its lease has run out."""
    for node in nodes_of(world, pilot):
        pilot.worked |= node.grants > 0
        if node.presence in ("connected", "away") or node.attempts:
            why = f"its pilot ended{': ' * bool(words)}{words}"
            if certain or not node.attempts:
                nodes.on_gone(world, NodeGone(node.name, False, why, write_off=True))
    if pilot.verb is None or pilot.doomed:
        become(world, pilot, "failed", pilot.reason if pilot.doomed else words)
    else:
        become(world, pilot, "killed" if pilot.verb == "kill" else "done", pilot.reason)
    if parent := world.live_pilots.get(pilot.parent or 0):
        world.ended_children.append(pilot)
        if parent.verb and not children(world, parent):
            _end(world, parent, "", certain=True)
