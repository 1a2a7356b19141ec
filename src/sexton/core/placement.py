"""Decides which job goes where.

Owners take turns, and each one's jobs go in the order of submission. When the job whose turn it is
cannot be placed, nothing overtakes it, so a large job is never starved. A job takes free resources
if there are any. Otherwise, if such jobs are short, it joins the end of a lane of its own shape.
"""

import math
from heapq import heappop, heappush

from sexton.core import ledger
from sexton.core.events import NodeJoined, Order, Place
from sexton.core.state import Attempt, Job, Lane, Node, Shape, World
from sexton.model.messages import Assign

# A lane holds about this much measured work behind its first attempt.
AHEAD_S = 0.008
LONGEST_LANE = 256
_MOST_PACES = 1024


def enqueue(world: World, job: Job) -> None:
    queue = world.queues.get(job.owner)
    if queue is None:
        queue = world.queues[job.owner] = []
    heappush(queue, job.id)


def on_node_joined(world: World, event: NodeJoined) -> None:
    node = world.nodes[event.name] = Node(event.name, event.cpus, event.cpus)
    if node.free:
        world.roomy[node.name] = node
    waiting, world.too_large = world.too_large, []
    for job_id in waiting:
        if job_id in world.jobs:
            enqueue(world, world.jobs[job_id])


def on_place(world: World, _: Place) -> None:
    queues = world.queues
    while queues:
        owner = next(iter(queues))
        queue = queues[owner]
        job = world.jobs.get(queue[0])
        if job and not _place(world, job):
            return
        heappop(queue)
        if not queue:
            del queues[owner]
        elif job and len(queues) > 1:
            queues[owner] = queues.pop(owner)


def _place(world: World, job: Job) -> bool:
    """Returns False if the job must keep its turn."""
    options = job.options
    shape = (job.context.id, type(job.task), options.cpus, options.env)
    for node in world.roomy.values():
        if options.cpus <= node.free:
            lane = Lane(world.last_attempt + 1, node, shape)
            ledger.grant(world, _assign(world, job, lane))
            world.hungry.setdefault(shape, {})[lane] = None
            return True
    lanes = world.hungry.get(shape)
    while lanes:
        lane = next(iter(lanes))
        del lanes[lane]
        if len(lane.attempts) < _depth(world, shape):
            _assign(world, job, lane)
            lanes[lane] = None
            return True
    if any(options.cpus <= node.total for node in world.nodes.values()):
        return False
    world.too_large.append(job.id)
    return True


def _depth(world: World, shape: Shape) -> int:
    pace_s = world.pace_s.get(shape, math.inf)
    return LONGEST_LANE if pace_s * LONGEST_LANE < AHEAD_S else 1 + int(AHEAD_S / pace_s)


def _assign(world: World, job: Job, lane: Lane) -> Attempt:
    job.attempt = world.last_attempt = world.last_attempt + 1
    attempt = world.attempts[job.attempt] = Attempt(job.attempt, job, lane)
    lane.attempts.append(attempt)
    assign = Assign(
        attempt.id, lane.id, job.id, job.attempts + 1, job.context.id, job.task, job.options
    )
    world.effects.append(Order(lane.node.name, assign, job.context))
    return attempt


def vacate(world: World, attempt: Attempt) -> None:
    """Takes an attempt that is over out of its lane, and lets the next one move up."""
    lane = attempt.lane
    del world.attempts[attempt.id]
    attempt.job.attempt = None
    lane.attempts.remove(attempt)
    if attempt.granted:
        ledger.release(world, attempt)
        if lane.attempts:
            ledger.grant(world, lane.attempts[0])
    if not lane.attempts:
        close(world, lane)
    elif lane.open and 2 * len(lane.attempts) <= _depth(world, lane.shape) + 1:
        # Refilled when half empty, so that its node is written to, and woken, less often.
        lanes = world.hungry.get(lane.shape)
        if lanes is None:
            lanes = world.hungry[lane.shape] = {}
        lanes[lane] = None


def close(world: World, lane: Lane) -> None:
    """Queues nothing more behind the attempts that the lane has."""
    lane.open = False
    lanes = world.hungry.get(lane.shape, {})
    lanes.pop(lane, None)
    if not lanes:
        world.hungry.pop(lane.shape, None)


def measure(world: World, shape: Shape, wall_s: float) -> None:
    """The pace rises at once and falls slowly: queueing behind a long job is the worse mistake."""
    pace_s = world.pace_s.get(shape)
    if pace_s is None and len(world.pace_s) >= _MOST_PACES:
        world.pace_s.clear()
    world.pace_s[shape] = wall_s if pace_s is None or wall_s > pace_s else (pace_s + wall_s) / 2
