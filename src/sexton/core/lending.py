"""A job that waits for its children lends its CPUs, and has the first claim to take them back.

While they are lent they are no part of its need, so every sum in the ledger stays exact.
"""

from msgspec import structs

from sexton.core import lanes, ledger
from sexton.core.events import LendRequested
from sexton.core.state import Attempt, Node, World


def on_lend_requested(world: World, event: LendRequested) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt and attempt.phase == "running" and attempt.lending != event.lending:
        attempt.lending = event.lending
        lanes.close(world, attempt.lane)
        world.unsaved.attempts[attempt.id] = attempt
        world.lenders[attempt.id] = attempt


def settle(world: World) -> None:
    """Follows every event, for as long as a loan is yet to be made or to be called in."""
    short: set[Node] = set()
    nodes = {attempt.lane.node for attempt in world.lenders.values()}
    for attempt in sorted(world.lenders.values(), key=lambda each: not each.lending):
        node = attempt.lane.node
        if attempt.phase != "running" or attempt.lending == bool(attempt.lent):
            del world.lenders[attempt.id]
        elif attempt.lending:
            # What is queued behind it would be granted these CPUs at its end, so that goes first.
            if attempt.granted and len(attempt.lane.attempts) == 1:
                _shift(world, attempt, "lend", -attempt.need.cpus)
        elif node not in short and node.free.cpus >= attempt.lent:
            _shift(world, attempt, "reclaim", attempt.lent)
        elif attempt.lent <= node.total.cpus:
            short.add(node)
        else:  # the node has shrunk below it, so it ends on borrowed time
            attempt.lending = True
    for node in nodes:
        if (node in short) != node.owing:
            node.owing = node in short
            for each in node.attempts.values():
                lanes.close(world, each.lane)
        ledger.refresh(world, node)


def _shift(world: World, attempt: Attempt, kind: str, cpus: int) -> None:
    ledger.shift(attempt, structs.replace(attempt.need, cpus=attempt.need.cpus + cpus))
    attempt.lent -= cpus
    world.tell(kind, attempt)
    del world.lenders[attempt.id]
