"""`Executor.map`: results in order, chunks, one deadline, and a bound on reading ahead."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from itertools import count, islice
from typing import Any

from msgspec import structs

from sexton.client.job import Job
from sexton.client.map_labels import Labels
from sexton.model.jobs import Options


def check(chunksize: int, buffersize: int | None) -> None:
    if chunksize < 1:
        raise ValueError("chunksize must be >= 1.")
    if buffersize is not None and not isinstance(buffersize, int):
        raise TypeError("buffersize must be an integer or None")
    if buffersize is not None and buffersize < 1:
        raise ValueError("buffersize must be None or > 0")


def chunks(items: Iterator[tuple[Any, ...]], size: int) -> Iterator[tuple[Any, ...]]:
    while chunk := tuple(islice(items, size)):
        yield (chunk,)


def keyed(
    submit: Callable[..., Job[Any]], options: Options, chunksize: int
) -> Callable[[tuple[Any, ...]], Job[Any]]:
    """Each job's key names its place in the input."""
    size = f"+{chunksize}" if chunksize > 1 else ""
    keys = (f"{options.key}/{start}{size}" for start in count(0, chunksize))
    return lambda item: submit(item, given=structs.replace(options, key=next(keys)))


def results(
    submit: Callable[[tuple[Any, ...]], Job[Any]],
    items: Iterator[tuple[Any, ...]],
    timeout: float | None,
    buffersize: int | None,
    labels: Labels,
) -> Iterator[Any]:
    deadline = None if timeout is None else time.monotonic() + timeout
    jobs: deque[Job[Any]] = deque()

    def submit_more(limit: int | None) -> None:
        for item in islice(items, limit):
            jobs.append(submit(item))
            labels.add(item)

    submit_more(buffersize)
    if not buffersize:
        items = iter(())  # `zip` would hold on to an item

    # Apart, so that the submitting above is done before the first result is asked for.
    def collect() -> Iterator[Any]:
        try:
            while jobs:
                try:
                    failure = jobs[0].exception(
                        None if deadline is None else deadline - time.monotonic()
                    )
                except (TimeoutError, CancelledError) as error:
                    labels.name_first(error)
                    raise
                if failure is not None:
                    labels.name_first(failure)
                    del failure  # the traceback would hold this frame, which holds the exception
                labels.drop_first()
                if buffersize:
                    submit_more(1)
                if labels.chunksize > 1:
                    yield from jobs.popleft().result()
                else:
                    yield jobs.popleft().result()
        finally:
            for job in jobs:
                job._stop("withdraw")
            jobs.clear()

    return collect()
