"""What an audit may set right. Each is an ordinary event, and is in the journal like any other."""

from sexton.core import attempts, grants, ledger
from sexton.core.events import Noted, Reclaimed, Recounted
from sexton.core.state import World
from sexton.model import resources


def on_noted(world: World, event: Noted) -> None:
    world.unsaved.entries.append(event.entry)


def on_recounted(world: World, event: Recounted) -> None:
    node = world.nodes[event.name]
    node.attempts = {key: each for key, each in node.attempts.items() if key in world.attempts}
    node.free = resources.copy(node.total)
    for attempt in node.attempts.values():
        if attempt.granted or attempt is attempt.lane.attempts[0]:
            attempt.granted = False
            ledger.hold(world, attempt)
    world.tell_of_node("recount", node, {"free": resources.show(node.free), "by": "audit"})
    ledger.refresh(world, node)


def on_reclaimed(world: World, event: Reclaimed) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt is None or attempt.phase not in ("running", "housekeeping"):
        return
    if attempt.phase == "running" and attempt.job_id in world.jobs:
        attempts.lose(world, attempt, "an audit found that its node knew nothing of it")
    else:
        grants.let_go(world, attempt)
