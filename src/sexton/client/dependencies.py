"""Lets `after` name jobs that have no ids yet, so that a chain does not wait at each link."""

from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

from sexton.client.job import Job
from sexton.client.options import MAX_AFTER


class After(tuple[int, ...]):
    """Stands in `Options.after`. It is the ids that are known, and has the jobs without one."""

    jobs: list[Job[Any]]


def take(given: dict[str, Any], connection: object) -> list[Job[Any]]:
    """Takes from the option `after` the connection's own jobs that have no id, and returns them."""
    after = given["after"]
    if type(after) is not list:
        if type(after) is Job:
            after = [after]
        elif not isinstance(after, Iterable) or isinstance(after, str | bytes):
            return []
    items = iter(after)
    first = list(islice(items, MAX_AFTER + 1))
    rest: list[Any] = []
    jobs: list[Job[Any]] = []
    for each in first:
        is_new = type(each) is Job and each._id is None and each._control is connection
        (jobs if is_new else rest).append(each)
    if len(first) > MAX_AFTER:  # it is for the check to count their ids
        given["after"] = chain(first, items)
        return []
    if rest or not jobs:
        given["after"] = rest
    else:
        del given["after"]
    return jobs


def id_of(job: Job[Any]) -> int:
    """Of one whose submit has been answered. It is 0 if that was refused."""
    with job._condition:
        job._condition.wait_for(lambda: job._id is not None or job._is_over())
        return job._id or 0
