"""Ranges of calls: one `JobState`, and once it is placed one `Attempt`, for many like jobs.

A range means the same as the jobs that it stands for, so it may be split at any time, and nobody
sees a change. It can be queued, placed behind other attempts, stopped and given back, and its calls
can all succeed. For anything else a call is first split off, and is an ordinary job from then on.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable

from msgspec import structs

from sexton.core import queues
from sexton.core.state import Attempt, ClusterState, JobState, NodeState
from sexton.model.groups import Span
from sexton.model.tasks import CallRange


def part(job: JobState, start: int, stop: int) -> JobState:
    """Some of a range's calls, as no part of the state."""
    task = job.task
    assert type(task) is CallRange
    return structs.replace(
        job,
        id=job.id + start,
        count=stop - start,
        serial=job.serial + start * task.serial_step,
        task=task.part(start, stop),
        position=job.position and job.position + start,
        params=task.params_at(start),
        sort_key=queues.sort_key_at(job, start),
    )


def unlist(cluster: ClusterState, job: JobState) -> None:
    del cluster.call_ranges[bisect_left(cluster.call_ranges, job.id)]


def split(cluster: ClusterState, job: JobState, count: int) -> JobState:
    """Leaves it its first calls, and returns the rest. The caller queues or assigns those."""
    rest, task, unsaved = part(job, count, job.count), job.task, cluster.unsaved
    assert type(task) is CallRange
    job.task, job.count, job.params = task.part(0, count), count, task.params_at(0)
    unsaved.range_parts[job.id], cluster.jobs[rest.id] = job, rest
    if count == 1:
        unlist(cluster, job)
        unsaved.new_jobs.append(job)
    if rest.count == 1:
        unsaved.new_jobs.append(rest)
    else:
        unsaved.range_parts[rest.id] = rest
        insort(cluster.call_ranges, rest.id)
    return rest


def _split_anywhere(cluster: ClusterState, job: JobState, count: int) -> JobState:
    rest = split(cluster, job, count)
    if job.attempt is None:
        queues.enqueue(cluster, rest)
        return rest
    first, rest.attempt = cluster.attempts[job.attempt], job.attempt + count
    later = structs.replace(
        first, id=rest.attempt, job_id=rest.id, job=rest, granted=False, count=rest.count
    )
    lane, first.count = first.lane, count
    lane.attempts.insert(lane.attempts.index(first) + 1, later)
    lane.extra -= 1
    cluster.attempts[later.id] = lane.node.attempts[later.id] = later
    cluster.unsaved.attempts |= {first.id: first, later.id: later}
    return rest


def isolate(cluster: ClusterState, first: int, last: int) -> None:
    """Afterwards no range has jobs both inside and outside this span of ids."""
    for job_id in (first, last + 1) if cluster.call_ranges else ():
        if (job := cluster.holding(job_id)) and job.id < job_id:
            _split_anywhere(cluster, job, job_id - job.id)


def within(cluster: ClusterState, spans: Iterable[Span]) -> list[int]:
    """Isolates the live jobs of these spans. Returns their ids, and of a range the first."""
    ids = []
    for job_id, last in spans:
        isolate(cluster, job_id, last)
        while job_id <= last:
            job = cluster.jobs.get(job_id)
            ids += [job_id] if job else []
            job_id += job.count if job else 1
    return ids


def ids_and_spans(jobs: Iterable[JobState]) -> tuple[list[int], list[Span]]:
    """Of the single ones, and of the ranges."""
    jobs = list(jobs)
    spans = [(job.id, job.id + job.count - 1) for job in jobs if job.count > 1]
    return sorted(job.id for job in jobs if job.count == 1), spans


def attempts_within(node: NodeState, first: int, last: int) -> list[Attempt]:
    """Those of the node that have an id in this span, in order."""
    found = node.attempts.get(first)
    if found and first + found.count > last:
        return [found]
    overlapping = (a for a in node.attempts.values() if a.id <= last and first < a.id + a.count)
    return sorted(overlapping, key=lambda each: each.id)


def isolate_attempts(cluster: ClusterState, node: NodeState, first: int, last: int) -> None:
    for each in attempts_within(node, first, last):
        if each.count > 1:
            shift = each.job_id - each.id
            end = each.id + each.count - 1
            isolate(cluster, shift + max(first, each.id), shift + min(last, end))


def one_by_one(cluster: ClusterState, attempt: Attempt) -> list[Attempt]:
    """Splits it into single attempts."""
    ids, job = range(attempt.id, attempt.id + attempt.count), attempt.job
    while job and job.count > 1:
        _split_anywhere(cluster, job, job.count - 1)
    return [attempt, *(cluster.attempts[each] for each in ids[1:])]
