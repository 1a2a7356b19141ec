"""Decides which job goes where.

Jobs are tried in the order of `queues`. One takes free resources if there are any. Otherwise, if
such jobs are short, it joins the end of a lane of its own shape. Otherwise it is blocked.

Later jobs may fill the gaps around a blocked one for as long as its elders, the attempts that were
there when it was blocked, would keep it waiting anyway. From then on the node is saved for it. So
it waits for one generation of overtakers at most, and no job needs to say how long it will take.
"""

from collections.abc import Iterator
from itertools import islice

from sexton.core import lanes, ledger, queues
from sexton.core.events import Order, Place
from sexton.core.state import Attempt, Bucket, Gang, Job, Lane, Node, Shape, Stock, World
from sexton.model import resources
from sexton.model.records import Need
from sexton.protocol.agent import Assign

# Past this many different needs that are blocked, no more gaps are looked for.
MOST_BLOCKED = 32


def suits(world: World, need: Need, node: Node) -> bool:
    """Whatever the node has free."""
    return (
        (need.node is None or need.node == node.name)
        and (need.python is None or node.local or need.python == node.offer.python)
        and (need.time_s is None or node.ends_at is None or world.now + need.time_s < node.ends_at)
    )


def _able(world: World, need: Need) -> Iterator[Node]:
    for node in world.nodes.values():
        if node.open and resources.fits(need, node.total) and suits(world, need, node):
            yield node


def _are_enough(nodes: Iterator[Node], need: Need) -> bool:
    return sum(1 for _ in islice(nodes, need.nodes)) == need.nodes


def _can_be_met(world: World, bucket: Bucket) -> bool:
    """The answer holds until a node opens or closes, unless time may run out for it."""
    need = bucket.need
    is_known = bucket.checked == world.epoch and not (need.time_s and world.live_pilots)
    return is_known or _are_enough(_able(world, need), need)


def on_place(world: World, _: Place) -> None:
    blocked: list[Bucket] = []
    while len(blocked) < MOST_BLOCKED and (bucket := queues.take_bucket(world)):
        while (job := queues.first(world, bucket)) and _place(world, job, blocked):
            queues.serve(world, bucket)
        if job is None:
            queues.put_back(world, bucket)
        elif _can_be_met(world, bucket):
            bucket.checked = world.epoch
            if bucket.blocked != job.order:
                bucket.blocked, bucket.elders = job.order, world.last_attempt
            blocked.append(bucket)
            if not world.roomy:
                break
        else:
            world.parked[bucket] = None
    for bucket in blocked:
        queues.put_back(world, bucket)


def _place(world: World, job: Job, blocked: list[Bucket]) -> bool:
    need, options = job.need, job.options
    chosen: list[Node] = []
    for node in world.roomy.values():
        if (
            resources.fits(need, node.free)
            and suits(world, need, node)
            and not (blocked and any(_is_saved(world, node, each, need) for each in blocked))
        ):
            chosen.append(node)
            if len(chosen) == need.nodes:
                break
    if need.nodes > 1:
        if len(chosen) == need.nodes:
            _assign_gang(world, job, chosen)
        return len(chosen) == need.nodes
    shape = (job.context.id, type(job.task), need, options.env, options.may_rerun)
    has_files = options.files or options.fetch
    if chosen:
        node = chosen[0]
        alone = has_files or need.gpus or node.offer.hooks
        lane = Lane(world.last_attempt + 1, node, None if alone else shape)
        _assign(world, job, lane)
        lanes.offer(world, lane)
        return True
    if blocked or has_files:
        return False
    following = lanes.with_room(world, shape) or _take_over(world, shape, need)
    if following:
        world.emptied.pop(following, None)
        _assign(world, job, following)
    return following is not None


def _take_over(world: World, shape: Shape, need: Need) -> Lane | None:
    """A lane that only waits for reports may go on with any job that its grant covers."""
    for lane in world.emptied:
        held = lane.attempts[-1].need
        if resources.fits(need, Stock(held.cpus, [], dict(held.counts))) and suits(
            world, need, lane.node
        ):
            lanes.close(world, lane)
            lane.shape = shape
            return lane
    return None


def _is_saved(world: World, node: Node, blocked: Bucket, overtaker: Need) -> bool:
    need = blocked.need
    if not (resources.fits(need, node.total) and suits(world, need, node)):
        return False
    # To take only what is to spare does no harm.
    counts = dict(need.counts)
    if (
        node.free.cpus - overtaker.cpus >= need.cpus
        and not (overtaker.gpus and need.gpus)
        and all(node.free.counts[name] - n >= counts.get(name, 0) for name, n in overtaker.counts)
    ):
        return False
    if not _is_clear(node, blocked):
        return False
    clear = (each for each in _able(world, need) if _is_clear(each, blocked))
    return need.nodes == 1 or _are_enough(clear, need)


def _is_clear(node: Node, blocked: Bucket) -> bool:
    """The job would fit, but for those that overtook it."""
    rest = resources.copy(node.total)
    for attempt in node.attempts.values():
        if attempt.granted and attempt.id <= blocked.elders:
            resources.add(rest, attempt.need, attempt.devices, -1)
    return resources.fits(blocked.need, rest)


def _assign_gang(world: World, job: Job, nodes: list[Node]) -> None:
    gang = Gang(world.last_attempt + 1)
    hosts = tuple(node.offer.agent.machine[0] for node in nodes)
    for node in nodes:
        _assign(world, job, Lane(world.last_attempt + 1, node, None), gang, hosts)
    job.attempt = gang.id


def _assign(
    world: World, job: Job, lane: Lane, gang: Gang | None = None, hosts: tuple[str, ...] = ()
) -> None:
    node, need = lane.node, job.need
    job.attempt = world.last_attempt = world.last_attempt + 1
    attempt = Attempt(job.attempt, job.id, job, lane, need)
    world.attempts[attempt.id] = node.attempts[attempt.id] = attempt
    world.unsaved.attempts[attempt.id] = attempt
    assign = Assign(
        attempt.id, lane.id, job.id, job.attempts + 1, job.context.id, job.task, job.options
    )
    if need.gpus:
        assign.devices = attempt.devices = resources.choose_devices(need, node.free)
    if gang:
        attempt.gang, assign.rank, assign.hosts = gang, len(gang.ranks), hosts
        gang.ranks.append(attempt)
    if not lane.attempts:
        ledger.grant(world, attempt)
    lane.attempts.append(attempt)
    world.effects.append(Order(node.name, assign, job.context))
