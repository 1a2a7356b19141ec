"""The order of queued jobs: by priority, then by turn, then by id.

Each of an owner's jobs gets the turn after the one before it, and a newcomer begins at the turn
that is being served. So owners alternate, however many jobs each has. The three numbers are packed
into one, which never changes and takes little room.

A child stands just ahead of where its parent stood. Otherwise the CPUs that parents lend would
go to more parents, and each of those holds a process.
"""

from heapq import heappop, heappush
from itertools import islice

from sexton.core.state import Bucket, ClusterState, JobState, OwnerState

_BITS = 56
_MASK = (1 << _BITS) - 1


def admit(cluster: ClusterState, job: JobState) -> None:
    owner = cluster.owners.get(job.owner)
    if owner is None:
        owner = cluster.owners[job.owner] = OwnerState()
    owner.live += 1
    parent = cluster.attempts.get(job.options.parent) if job.options.parent else None
    if parent and parent.job:
        place = (parent.job.order >> _BITS) - 1 - (job.options.priority << _BITS)
        job.order = (place << _BITS) + job.id
        return
    owner.turn = max(owner.turn, cluster.turn) + 1
    job.order = (((-job.options.priority << _BITS) + owner.turn) << _BITS) + job.id


def dismiss(cluster: ClusterState, job: JobState) -> None:
    owner = cluster.owners[job.owner]
    owner.live -= 1
    if not owner.live:
        del cluster.owners[job.owner]
    if not cluster.jobs:  # what is left are orders of jobs that ended in the queue
        cluster.buckets.clear()
        cluster.bucket_heap.clear()
        cluster.unschedulable.clear()


def enqueue(cluster: ClusterState, job: JobState) -> None:
    bucket = cluster.buckets.get(job.need)
    if bucket is None:
        bucket = cluster.buckets[job.need] = Bucket(job.need)
    heappush(bucket.orders, job.order)
    if (bucket.listed is None or job.order < bucket.listed) and bucket not in cluster.unschedulable:
        put_back(cluster, bucket)


def take_bucket(cluster: ClusterState) -> Bucket | None:
    """The bucket whose first job is next. The caller puts it back, or parks it."""
    while cluster.bucket_heap:
        order, _, bucket = heappop(cluster.bucket_heap)
        if order == bucket.listed:
            bucket.listed = None
            return bucket
    return None


def put_back(cluster: ClusterState, bucket: Bucket) -> None:
    if bucket.orders:
        bucket.listed = bucket.orders[0]
        cluster.listings += 1
        heappush(cluster.bucket_heap, (bucket.listed, cluster.listings, bucket))
    else:
        del cluster.buckets[bucket.need]


def first(cluster: ClusterState, bucket: Bucket) -> JobState | None:
    """Its first job, unless another bucket's comes before that."""
    orders, bucket_heap = bucket.orders, cluster.bucket_heap
    while orders and not (bucket_heap and bucket_heap[0][0] < orders[0]):
        if job := cluster.jobs.get(orders[0] & _MASK):
            return job
        heappop(orders)
    return None


def has_jobs(cluster: ClusterState, bucket: Bucket) -> bool:
    while bucket.orders and bucket.orders[0] & _MASK not in cluster.jobs:
        heappop(bucket.orders)
    return bool(bucket.orders)


def count(cluster: ClusterState, bucket: Bucket, most: int) -> int:
    """Its jobs, without those that ended in the queue."""
    live = (order for order in bucket.orders if order & _MASK in cluster.jobs)
    return sum(1 for _ in islice(live, most))


def job_at(cluster: ClusterState, order: int) -> JobState | None:
    """None if it has ended."""
    return cluster.jobs.get(order & _MASK)


def some_job(cluster: ClusterState, bucket: Bucket) -> JobState | None:
    return cluster.jobs[bucket.orders[0] & _MASK] if has_jobs(cluster, bucket) else None


def serve(cluster: ClusterState, bucket: Bucket) -> None:
    order = heappop(bucket.orders)
    if not cluster.jobs[order & _MASK].options.parent:
        cluster.turn = order >> _BITS & _MASK


def reconsider(cluster: ClusterState) -> None:
    """The open nodes have changed."""
    cluster.epoch += 1
    while cluster.unschedulable:
        put_back(cluster, cluster.unschedulable.popitem()[0])
