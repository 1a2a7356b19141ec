"""How many short jobs are queued ahead at a node, and where."""

import math

from sexton.core.state import Lane, Shape, World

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
    if shape and 2 * len(lane.attempts) <= depth(world, shape) + 1:
        lanes = world.hungry.get(shape)
        if lanes is None:
            lanes = world.hungry[shape] = {}
        lanes[lane] = None


def with_room(world: World, shape: Shape) -> Lane | None:
    lanes = world.hungry.get(shape)
    while lanes:
        lane = next(iter(lanes))
        del lanes[lane]
        if len(lane.attempts) < depth(world, shape):
            lanes[lane] = None
            return lane
    return None


def close(world: World, lane: Lane) -> None:
    """Queues nothing more behind the attempts that the lane has."""
    if lane.shape:
        lanes = world.hungry.get(lane.shape, {})
        lanes.pop(lane, None)
        if not lanes:
            world.hungry.pop(lane.shape, None)
        lane.shape = None
