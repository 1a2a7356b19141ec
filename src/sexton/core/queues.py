"""The order of queued jobs: by priority, then by turn, then by id.

Each of an owner's jobs gets the turn after the one before it, and a newcomer begins at the turn
that is being served. So owners alternate, however many jobs each has. The three numbers are packed
into one sort key, which never changes and takes little room.

A child stands just ahead of where its parent stood. Otherwise the CPUs that parents lend would
go to more parents, and each of those holds a process.
"""

from heapq import heappop, heappush

from sexton.core import actors
from sexton.core.state import Bucket, ClusterState, JobState, OwnerState

_BITS = 56
_MASK = (1 << _BITS) - 1


def add(cluster: ClusterState, job: JobState) -> None:
    owner = cluster.owners.get(job.owner)
    if owner is None:
        owner = cluster.owners[job.owner] = OwnerState()
    owner.live += job.count
    if job.options.parent and follow_parent(cluster, job):
        return
    owner.turn = max(owner.turn, cluster.turn) + 1
    job.sort_key = (((-job.options.priority << _BITS) + owner.turn) << _BITS) + job.id
    owner.turn += job.count - 1


def sort_key_at(job: JobState, index: int) -> int:
    """Of a call of a range, each of which has a turn of its own."""
    return job.sort_key + (index << _BITS) + index


def follow_parent(cluster: ClusterState, job: JobState) -> bool:
    """Gives a child its place, before it is enqueued. Returns False if no parent is running."""
    parent = cluster.attempts.get(job.options.parent)
    if not (parent and parent.job):
        return False
    place = (parent.job.sort_key >> _BITS) - 1 - (job.options.priority << _BITS)
    job.sort_key = (place << _BITS) + job.id
    return True


def remove(cluster: ClusterState, job: JobState) -> None:
    owner = cluster.owners[job.owner]
    owner.live -= job.count
    if not owner.live:
        del cluster.owners[job.owner]
    if not cluster.jobs:  # what is left are sort keys of jobs that ended in the queue
        cluster.buckets.clear()
        cluster.bucket_heap.clear()
        cluster.unschedulable.clear()


def enqueue(cluster: ClusterState, job: JobState) -> None:
    if job.options.actor:  # its calls have a queue of their own
        actors.mark_due(cluster, job.options.actor)
        return
    bucket = cluster.buckets.get(job.need)
    if bucket is None:
        bucket = cluster.buckets[job.need] = Bucket(job.need)
    heappush(bucket.sort_keys, job.sort_key)
    is_first = bucket.heap_key is None or job.sort_key < bucket.heap_key
    if is_first and bucket not in cluster.unschedulable:
        put_back(cluster, bucket)


def enqueue_behind(bucket: Bucket, job: JobState) -> None:
    """In a bucket that has been taken, and whose first job comes before this one."""
    heappush(bucket.sort_keys, job.sort_key)


def take_bucket(cluster: ClusterState) -> Bucket | None:
    """The bucket whose first job is next. The caller puts it back, or marks it unschedulable."""
    while cluster.bucket_heap:
        sort_key, _, bucket = heappop(cluster.bucket_heap)
        if sort_key == bucket.heap_key:
            bucket.heap_key = None
            return bucket
    return None


def put_back(cluster: ClusterState, bucket: Bucket) -> None:
    if bucket.sort_keys:
        bucket.heap_key = bucket.sort_keys[0]
        cluster.heap_pushes += 1
        heappush(cluster.bucket_heap, (bucket.heap_key, cluster.heap_pushes, bucket))
    else:
        del cluster.buckets[bucket.need]


def first(cluster: ClusterState, bucket: Bucket) -> JobState | None:
    """Its first job, unless another bucket's comes before that."""
    sort_keys, bucket_heap = bucket.sort_keys, cluster.bucket_heap
    while sort_keys and not (bucket_heap and bucket_heap[0][0] < sort_keys[0]):
        if job := cluster.jobs.get(sort_keys[0] & _MASK):
            return job
        heappop(sort_keys)
    return None


def has_jobs(cluster: ClusterState, bucket: Bucket) -> bool:
    while bucket.sort_keys and bucket.sort_keys[0] & _MASK not in cluster.jobs:
        heappop(bucket.sort_keys)
    return bool(bucket.sort_keys)


def job_at(cluster: ClusterState, sort_key: int) -> JobState | None:
    """None if it has ended."""
    return cluster.jobs.get(sort_key & _MASK)


def some_job(cluster: ClusterState, bucket: Bucket) -> JobState | None:
    return cluster.jobs[bucket.sort_keys[0] & _MASK] if has_jobs(cluster, bucket) else None


def take_first(bucket: Bucket) -> None:
    """For a job that is not being placed."""
    heappop(bucket.sort_keys)


def pop_first(cluster: ClusterState, bucket: Bucket) -> None:
    sort_key = heappop(bucket.sort_keys)
    if not (job := cluster.jobs[sort_key & _MASK]).options.parent:
        cluster.turn = (sort_key >> _BITS & _MASK) + job.count - 1


def on_nodes_changed(cluster: ClusterState) -> None:
    """The open nodes have changed."""
    cluster.epoch += 1
    while cluster.unschedulable:
        put_back(cluster, cluster.unschedulable.popitem()[0])
