"""Whether a private pool waits in vain. Its client may have nobody else to tell it."""

from collections.abc import Iterator

from sexton.core import autoscale, explain, pilots, prospects, queues
from sexton.core.state import Node, World
from sexton.model.records import Need
from sexton.protocol.client import Stalled


def _may_grow(world: World) -> bool:
    return any(
        autoscale.demand(world, pilot)[0] > 0
        if pilot.request.auto
        else pilot.verb
        or (_may_help(world) if pilots.nodes_to_come(pilot) else not _has_agent(world, pilot.id))
        for pilot in world.live_pilots.values()
    )


def _may_help(world: World) -> bool:
    """Nobody should wait in an engine's queue for nodes that are known to be of no use."""
    return not all(prospects.why_never(world, need) for need in _parked(world))


def _parked(world: World) -> Iterator[Need]:
    return (bucket.need for bucket in world.parked if queues.has_jobs(world, bucket))


def _has_agent(world: World, pilot: int) -> bool:
    """If not, the engine is about to say why."""
    return any(node.offer.pilot == pilot and not _is_going(node) for node in world.nodes.values())


def _is_going(node: Node) -> bool:
    return node.presence != "connected" or node.leaving


def find(world: World) -> Stalled:
    if world.attempts or world.heads or _may_grow(world):
        return Stalled("")
    if any(node.local and _is_going(node) for node in world.nodes.values()):
        return Stalled("")  # its agent is being replaced
    why = next(filter(None, (explain.why_parked(world, need) for need in _parked(world))), "")
    asked = [pilot for pilot in world.pilots.values() if pilot.parent is None]
    if not why or not asked:
        return Stalled(why)
    last = next((pilot for pilot in reversed(asked) if pilot.state == "failed"), asked[-1])
    if last.state in ("pending", "running"):
        is_about_jobs = last.request.auto and last.reason
        return Stalled(last.reason.removeprefix("a job ") if is_about_jobs else why)
    never_ran = last.state == "failed" and not last.joined
    ended = "failed" if last.state == "failed" else f"is {last.state}"
    return Stalled(f"has nowhere to run, as pilot {last.id} {ended}: {last.reason}", never_ran)
