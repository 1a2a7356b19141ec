"""Nodes come, fall silent, return and leave.

On every connection the two sides reconcile. An agent records an attempt in its spool before it
starts it, and keeps it until its end is acknowledged. So an attempt that an unbroken spool does not
hold never began, and one that a new spool does not hold is lost.
"""

from msgspec import structs

from sexton.core import attempts, grants, ledger
from sexton.core.events import (
    Disconnect,
    DrainRequested,
    NodeAway,
    NodeGone,
    NodeHeard,
    NodeJoined,
    NodeLeaving,
    NodeResized,
    Order,
    SettledLate,
    Tick,
)
from sexton.core.state import Attempt, Node, World
from sexton.model import resources
from sexton.model.records import Entry
from sexton.protocol.agent import Join, Refuse, Returned, StopAttempt, Verb

# No more than this is counted from one tick to the next. The rest, the controller was frozen.
_LONGEST_STEP_S = 2.0
_LONGEST_TICK_S = 1.0


def tick_s(world: World) -> float | None:
    """How soon a `Tick` is due, if one is."""
    leases = [node.lease_s / 10 for node in world.nodes.values() if node.lease_s and _leased(node)]
    holds = [(gang.release_at or 0) - world.now for gang in world.holding.values()]
    return max(0, min([_LONGEST_TICK_S, *leases, *holds])) if leases or holds else None


def _leased(node: Node) -> bool:
    return node.presence in ("connected", "away") or bool(node.attempts)


def _awake_s(world: World) -> float:
    return world.awake_s + min(world.now - world.ticked_at, _LONGEST_STEP_S)


def silent_s(world: World, node: Node) -> float:
    return max(0.0, _awake_s(world) - node.heard_at)


def refusal(world: World, join: Join) -> Refuse | None:
    """A name belongs to one spool for as long as attempts may run under it."""
    node = world.nodes.get(join.offer.name)
    if node is None or node.offer.agent.spool in (join.offer.agent.spool, join.replaces):
        return None
    holder = node.offer.agent
    who = f"the name {node.name} belongs to the agent with pid {holder.pid} on {holder.machine[0]}"
    if node.presence == "connected":
        return Refuse(f"{who}; choose another with --name", holder)
    return Refuse(f"{who} until its lease ends", holder, True) if node.attempts else None


def is_overtaken(world: World, join: Join, opened_at: float) -> bool:
    """A link that mends may deliver a join that its agent has given up, after a later one.

    It would pass for proof that what was assigned since never began. An agent speaks only once it
    is greeted, so its connections are accepted in the order of its joins.
    """
    node = world.nodes.get(join.offer.name)
    return node is not None and opened_at < node.opened_at


def on_joined(world: World, event: NodeJoined) -> None:
    offer, holds = event.join.offer, set(event.join.holds)
    node = world.nodes.get(offer.name)
    if node is None:
        node = Node(offer.name, offer, resources.offered(offer), resources.offered(offer))
        world.nodes[node.name] = node
    was = node.offer
    if (was.cpus, was.gpus, was.counts) == (offer.cpus, offer.gpus, offer.counts):
        node.offer, node.resized = offer, None
    else:
        node.offer = type(offer)(offer.name, offer.agent, was.cpus, was.gpus, was.counts)
        node.resized = offer
    # Until it hears of a shorter lease, its keepers go by the one before.
    excess_s = (node.lease_s or 0) - (event.lease_s or 0) if node.attempts else 0
    node.heard_at = max(_awake_s(world), node.heard_at + excess_s)
    node.lease_s, node.local = event.lease_s, event.lease_s is None
    node.opened_at, node.leaving = event.opened_at, event.join.leaving
    node.note = node.note if node.leaving else ""
    node.ends_at = None if event.join.left_s is None else world.now + event.join.left_s
    detail = {"pid": offer.agent.pid, "host": offer.agent.machine[0]}
    world.tell_of_node("join", node, detail | {"total": resources.show(node.total)})

    unknown = [each for each in node.attempts.values() if each.id not in holds]
    if was.agent.spool == offer.agent.spool:
        attempts.on_returned(world, Returned([each.id for each in unknown]))
    _give_up(world, unknown, f"node {node.name} came back without its spool")
    for attempt in node.attempts.values():
        if attempt.phase == "running" and (verb := _standing_order(attempt)):
            world.effects.append(Order(node.name, StopAttempt(attempt.id, verb)))
    node.written_off = {each: job for each, job in node.written_off.items() if each in holds}
    for attempt_id in sorted(holds - node.attempts.keys()):
        node.written_off.setdefault(attempt_id, 0)
        world.effects.append(Order(node.name, StopAttempt(attempt_id, "kill")))
    node.presence = "connected"
    ledger.refresh(world, node)


def _standing_order(attempt: Attempt) -> Verb | None:
    if attempt.killed:
        return "kill"
    if attempt.stopped_by or attempt.cause == "cancel":
        return "cancel"
    return "withdraw" if attempt.withdrawn else None


def on_settled_late(world: World, event: SettledLate) -> None:
    node = world.nodes[event.name]
    if job_id := node.written_off.pop(event.attempt, 0):
        world.unsaved.entries.append(Entry("late", job_id, event.attempt, node.name))
    world.unsaved.nodes[node.name] = node
    ledger.refresh(world, node)


def _give_up(world: World, those: list[Attempt], why: str) -> None:
    for attempt in sorted(those, key=lambda each: -each.id):
        if attempt.phase == "running":
            attempts.lose(world, attempt, why)
        elif attempt.phase == "housekeeping":
            grants.let_go(world, attempt)
        elif attempt.phase == "clean" and attempt.gang:
            grants.review(world, attempt.gang)


def on_resized(world: World, event: NodeResized) -> None:
    node = world.nodes[event.name]
    node.resized = structs.replace(node.resized or node.offer, cpus=event.cpus)
    ledger.refresh(world, node)


def on_heard(world: World, event: NodeHeard) -> None:
    world.nodes[event.name].heard_at = _awake_s(world)


def on_away(world: World, event: NodeAway) -> None:
    node = world.nodes[event.name]
    if node.presence == "connected":
        node.presence = "away"
        world.tell_of_node("away", node)
        ledger.refresh(world, node)
        _review_holds(world)


def on_leaving(world: World, event: NodeLeaving) -> None:
    node = world.nodes[event.name]
    if node.note != event.why:
        world.tell_of_node("leaving", node, {"reason": event.why})
    node.leaving, node.note = True, event.why
    ledger.refresh(world, node)


def on_gone(world: World, event: NodeGone) -> None:
    node = world.nodes[event.name]
    node.presence = "left" if event.orderly else "lost"
    node.note = event.why or node.note
    world.tell_of_node(node.presence, node, {"reason": node.note})
    ledger.refresh(world, node)
    if event.write_off:
        held = [each for each in node.attempts.values() if each.phase != "clean"]
        node.written_off |= {each.id: each.job_id for each in held}
        _give_up(world, list(node.attempts.values()), f"node {node.name} was lost: {node.note}")
        world.effects.append(Disconnect(node.name))
    _review_holds(world)


def on_drain_requested(world: World, event: DrainRequested) -> None:
    node = world.nodes[event.name]
    if event.reason is not None:
        node.drain = None
        grants.drain(world, node, event.reason)
    elif node.drain is not None:
        node.drain = None
        world.tell_of_node("undrain", node)
        ledger.refresh(world, node)


def on_tick(world: World, _: Tick) -> None:
    step_s = min(world.now - world.ticked_at, _LONGEST_STEP_S)
    # Under a short lease, even that much is too much to count.
    frozen = [node for node in world.nodes.values() if node.lease_s and step_s > node.lease_s / 4]
    world.awake_s, world.ticked_at = world.awake_s + step_s, world.now
    for node in frozen:
        node.heard_at = max(node.heard_at, min(node.heard_at + step_s, world.awake_s))
    for node in world.nodes.values():
        if node.lease_s and _leased(node) and silent_s(world, node) >= node.lease_s:
            why = f"it was silent for its lease of {node.lease_s:g} s"
            on_gone(world, NodeGone(node.name, False, why, write_off=True))
    _review_holds(world)


def _review_holds(world: World) -> None:
    for gang in list(world.holding.values()):
        grants.review(world, gang)
