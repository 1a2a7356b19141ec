"""Hands the result of a job to the jobs that have it among their arguments.

The core takes it from the outcome of a job that ends. It knows nothing of one that had ended
before, so it asks the controller for that.
"""

from collections import Counter
from collections.abc import Iterable
from typing import TypeVar

from sexton.core.events import ValuesNeededEffect
from sexton.core.state import ClusterState, JobState
from sexton.model.jobs import files_among
from sexton.model.tasks import Call, JobValues

K = TypeVar("K")


def register(cluster: ClusterState, job: JobState, *, waits: bool) -> None:
    """Without `waits`, the values must be supplied before the next job is placed."""
    assert type(job.task) is Call
    earlier = job.values = dict.fromkeys(job.task.jobs, ())
    cluster.argument_jobs.update(earlier.keys())
    if ended := sorted(each for each in earlier if not cluster.is_live(each)):
        cluster.effects.append(ValuesNeededEffect(job.id, ended))
        if waits:
            cluster.lacking[job.id] = set(ended)
            job.waits, job.state = job.waits + 1, "waiting"


def takes(job: JobState, of: int) -> bool:
    return job.state == "waiting" and job.values is not None and of in job.values


def give(
    cluster: ClusterState, job: JobState, of: int, values: JobValues, node: str | None
) -> None:
    assert job.values is not None
    if job.values.get(of) == ():
        job.values[of] = values
        for name, size in files_among(*values):
            cluster.argument_files[name] += 1
            if node and (size, node) > (job.near or (0, "")):
                job.near = size, node


def release(cluster: ClusterState, job: JobState) -> None:
    assert job.values is not None
    cluster.lacking.pop(job.id, None)
    _count_down(cluster.argument_jobs, job.values)
    files = (file for values in job.values.values() for file in files_among(*values))
    _count_down(cluster.argument_files, (name for name, _ in files))


def _count_down(counts: Counter[K], keys: Iterable[K]) -> None:
    for key in keys:
        counts[key] -= 1
        if not counts[key]:
            del counts[key]
