"""How many short jobs are queued ahead at a node, and where."""

import math

from sexton.core.state import Attempt, Lane, Shape, World
from sexton.protocol.agent import Exited

# A lane holds about this much measured work behind its first attempt.
AHEAD_S = 0.012
LONGEST = 256
_MOST_PACES = 1024


def depth(world: World, shape: Shape) -> int:
    pace_s = world.pace_s.get(shape, math.inf)
    return LONGEST if pace_s * LONGEST < AHEAD_S else 1 + int(AHEAD_S / pace_s)


def measure(world: World, shape: Shape, wall_s: float) -> None:
    """The pace rises at once and falls slowly: queueing behind a long job is the worse mistake."""
    pace_s = world.pace_s.get(shape)
    if pace_s is None and len(world.pace_s) >= _MOST_PACES:
        world.pace_s.clear()
    world.pace_s[shape] = wall_s if pace_s is None or wall_s > pace_s else (pace_s + wall_s) / 2


def offer(world: World, lane: Lane) -> None:
    """A lane is refilled when half empty, so that its node is written to, and woken, less often."""
    shape = lane.shape
    if shape and 2 * (len(lane.attempts) - lane.exited) <= depth(world, shape) + 1:
        lanes = world.hungry.get(shape)
        if lanes is None:
            lanes = world.hungry[shape] = {}
        lanes[lane] = None


def with_room(world: World, shape: Shape) -> Lane | None:
    lanes = world.hungry.get(shape)
    while lanes:
        lane = next(iter(lanes))
        del lanes[lane]
        if _has_room(world, lane, shape):
            lanes[lane] = None
            return lane
    return None


def _has_room(world: World, lane: Lane, shape: Shape) -> bool:
    """Where a job's timeout must fit into its node's time, it is sent only to start at once."""
    ahead, time_s, ends_at = len(lane.attempts) - lane.exited, shape[2].time_s, lane.node.ends_at
    if time_s and ends_at:
        return not ahead and world.now + time_s < ends_at
    return ahead < depth(world, shape)


def on_exited(world: World, event: Exited) -> None:
    attempt = world.attempts.get(event.attempt)
    if attempt and attempt.phase == "running" and not attempt.exited:
        attempt.exited = True
        lane = attempt.lane
        lane.exited += 1
        offer(world, lane)
        if lane.shape and lane.exited == len(lane.attempts):
            world.emptied[lane] = None


def has_slot(attempt: Attempt) -> bool:
    """It waits behind no other."""
    return next((each for each in attempt.lane.attempts if not each.exited), None) is attempt


def close(world: World, lane: Lane) -> None:
    """Queues nothing more behind the attempts that the lane has."""
    if lane.shape:
        world.emptied.pop(lane, None)
        lanes = world.hungry.get(lane.shape, {})
        lanes.pop(lane, None)
        if not lanes:
            world.hungry.pop(lane.shape, None)
        lane.shape = None
