"""A grant's life once its attempt is over: housekeeping, then release, node by node."""

from sexton.core import lanes, ledger
from sexton.core.events import HousekeepingKilled, Order
from sexton.core.state import Attempt, Gang, Node, World
from sexton.protocol.agent import Cleaned, StopHousekeeping


def on_cleaned(world: World, event: Cleaned) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt and attempt.phase == "housekeeping":
        world.tell("cleaned", attempt, {"error": event.error} if event.error else None)
        if event.error:
            drain(world, attempt.lane.node, f"after job {attempt.job_id}, {event.error}")
        let_go(world, attempt)


def on_housekeeping_killed(world: World, event: HousekeepingKilled) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt and attempt.phase == "housekeeping":
        world.tell("kill_housekeeping", attempt)
        world.effects.append(Order(attempt.lane.node.name, StopHousekeeping(attempt.id)))


def drain(world: World, node: Node, reason: str) -> None:
    """The first reason stays."""
    if node.drain is None:
        node.drain = reason
        world.tell_of_node("drain", node, {"reason": reason})
        ledger.refresh(world, node)


def let_go(world: World, attempt: Attempt) -> None:
    """The attempt's node has nothing more to do for it."""
    attempt.phase = "clean"
    node = attempt.lane.node
    if node.stuck and node.stuck.pop(attempt.id, None) is not None:
        ledger.refresh(world, node)
    if attempt.gang:
        world.unsaved.attempts[attempt.id] = attempt
        review(world, attempt.gang)
    else:
        _vacate(world, attempt, final=True)
        del world.attempts[attempt.id]


def review(world: World, gang: Gang) -> None:
    """Releases a gang's clean nodes, unless they are to wait for the others."""
    clean = [rank for rank in gang.ranks if rank.phase == "clean"]
    pending = [rank for rank in gang.ranks if rank.phase in ("running", "housekeeping")]
    if clean and gang.release_at is None:
        gang.release_at = world.now + world.release_after_s
    may_wait = gang.release_at is not None and world.now < gang.release_at
    if may_wait and any(rank.lane.node.presence == "connected" for rank in pending):
        world.holding[gang.id] = gang
        clean = [rank for rank in clean if rank.lane.node.presence in ("lost", "left")]
    else:
        world.holding.pop(gang.id, None)
    for rank in clean:
        _vacate(world, rank, final=not pending and rank is clean[-1])
    if clean and not pending:
        for rank in gang.ranks:
            if rank.granted:
                world.tell("bug", rank, {"error": "still held after the final release"})
                _vacate(world, rank, final=False)
            del world.attempts[rank.id]
            world.unsaved.attempts[rank.id] = rank
        gang.ranks.clear()  # the collector does not look into attempts, so no cycle may stay


def _vacate(world: World, attempt: Attempt, *, final: bool) -> None:
    """Takes the attempt out of its lane, and lets the next one move up."""
    lane = attempt.lane
    attempt.phase = "released"
    world.unsaved.attempts[attempt.id] = attempt
    lane.node.attempts.pop(attempt.id, None)
    if attempt in lane.attempts:
        lane.attempts.remove(attempt)
        lane.exited -= attempt.exited
    if attempt.granted:
        ledger.release(world, attempt, final=final)
        if lane.attempts:
            ledger.grant(world, lane.attempts[0])
    if lane.attempts:
        lanes.offer(world, lane)
    else:
        lanes.close(world, lane)
    if lane.node.resized:
        ledger.refresh(world, lane.node)
