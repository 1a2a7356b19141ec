"""The order of queued jobs: by priority, then by turn, then by id.

Each of an owner's jobs gets the turn after the one before it, and a newcomer begins at the turn
that is being served. So owners alternate, however many jobs each has. The three numbers are packed
into one, which never changes and takes little room.

A child stands just ahead of where its parent stood. Otherwise the CPUs that parents lend would
go to more parents, and each of those holds a process.
"""

from heapq import heappop, heappush
from itertools import islice

from sexton.core.state import Bucket, Job, Owner, World

_BITS = 56
_MASK = (1 << _BITS) - 1


def admit(world: World, job: Job) -> None:
    owner = world.owners.get(job.owner)
    if owner is None:
        owner = world.owners[job.owner] = Owner()
    owner.live += 1
    parent = world.attempts.get(job.options.parent) if job.options.parent else None
    if parent and parent.job:
        place = (parent.job.order >> _BITS) - 1 - (job.options.priority << _BITS)
        job.order = (place << _BITS) + job.id
        return
    owner.turn = max(owner.turn, world.turn) + 1
    job.order = (((-job.options.priority << _BITS) + owner.turn) << _BITS) + job.id


def dismiss(world: World, job: Job) -> None:
    owner = world.owners[job.owner]
    owner.live -= 1
    if not owner.live:
        del world.owners[job.owner]
    if not world.jobs:  # what is left are orders of jobs that ended in the queue
        world.buckets.clear()
        world.heads.clear()
        world.parked.clear()


def enqueue(world: World, job: Job) -> None:
    bucket = world.buckets.get(job.need)
    if bucket is None:
        bucket = world.buckets[job.need] = Bucket(job.need)
    heappush(bucket.orders, job.order)
    if (bucket.listed is None or job.order < bucket.listed) and bucket not in world.parked:
        put_back(world, bucket)


def take_bucket(world: World) -> Bucket | None:
    """The bucket whose first job is next. The caller puts it back, or parks it."""
    while world.heads:
        order, _, bucket = heappop(world.heads)
        if order == bucket.listed:
            bucket.listed = None
            return bucket
    return None


def put_back(world: World, bucket: Bucket) -> None:
    if bucket.orders:
        bucket.listed = bucket.orders[0]
        world.listings += 1
        heappush(world.heads, (bucket.listed, world.listings, bucket))
    else:
        del world.buckets[bucket.need]


def first(world: World, bucket: Bucket) -> Job | None:
    """Its first job, unless another bucket's comes before that."""
    orders, heads = bucket.orders, world.heads
    while orders and not (heads and heads[0][0] < orders[0]):
        if job := world.jobs.get(orders[0] & _MASK):
            return job
        heappop(orders)
    return None


def has_jobs(world: World, bucket: Bucket) -> bool:
    while bucket.orders and bucket.orders[0] & _MASK not in world.jobs:
        heappop(bucket.orders)
    return bool(bucket.orders)


def count(world: World, bucket: Bucket, most: int) -> int:
    """Its jobs, without those that ended in the queue."""
    live = (order for order in bucket.orders if order & _MASK in world.jobs)
    return sum(1 for _ in islice(live, most))


def some_job(world: World, bucket: Bucket) -> Job | None:
    return world.jobs[bucket.orders[0] & _MASK] if has_jobs(world, bucket) else None


def serve(world: World, bucket: Bucket) -> None:
    order = heappop(bucket.orders)
    if not world.jobs[order & _MASK].options.parent:
        world.turn = order >> _BITS & _MASK


def reconsider(world: World) -> None:
    """The open nodes have changed."""
    world.epoch += 1
    while world.parked:
        put_back(world, world.parked.popitem()[0])
