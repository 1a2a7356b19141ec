"""Keeps Dask's scheduler supplied with the size of a pool that may grow.

Dask reads an executor's `_max_workers` once for each computation, and keeps so many tasks
submitted. More would cost memory, as it finishes a branch of its graph before it begins another.
So it gets a number that follows the pool, and is woken when that grows.
"""

import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from msgspec import structs

from sexton.client.connection import Connection
from sexton.client.job import Job
from sexton.model.jobs import UNIT, Options
from sexton.model.pilots import FINAL_PILOT
from sexton.protocol import client as cp

REFRESH_S = 0.25
# Automatic pilots are requested only for jobs that wait, so at least this many more are submitted.
_WAITING_JOBS = 32


def offered_cpus(connection: Connection) -> float:
    nodes = connection.ask(cp.ListNodes())
    return float(sum(node["total"]["cpus"] for node in nodes if node["state"] == "up"))


def without_key(options: Options, library: str) -> Options:
    """A library that submits all its work through one view would get one result for all of it."""
    if options.key is None:
        return options
    warnings.warn(
        f"the key {options.key!r} is not used: {library} forms its batches anew in each run, so "
        "all of them are run. Give it a view with key=None",
        RuntimeWarning,
        stacklevel=2,
    )
    return structs.replace(options, key=None)


class _LiveSize(int):
    """The size when it was read, except in the two sums in which Dask uses it."""

    now: Callable[[], int]

    def __new__(cls, now: Callable[[], int]) -> Self:
        size = super().__new__(cls, now())
        size.now = now
        return size

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __sub__(self, other: int) -> int:
        return self.now() - other

    def __neg__(self) -> int:
        return -self.now()


class DaskWindow:
    """One for a pool and all its views."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._own_cpus: int | None = None
        self._cpus = 0.0  # that jobs should be submitted for
        self._lock = threading.Lock()
        self._jobs: set[Job[Any]] = set()
        self._is_watching = False

    def resize(self, own_cpus: int) -> None:
        self._own_cpus = own_cpus

    def size(self, own_cpus: int, options: Options) -> int:
        """How many jobs with these options to keep submitted."""
        if self._own_cpus is None:
            self._cpus = self._own_cpus = own_cpus
        self._refresh()
        return _LiveSize(lambda: max(1, round(self._cpus * UNIT) // options.cpus))

    def _refresh(self) -> None:
        connection = self._connection
        pilots = connection.session.pilots.copy().values()
        live = [view for view in pilots if view["state"] not in FINAL_PILOT]
        with suppress(RuntimeError, ConnectionError, ValueError):  # the last count stands
            is_alone = connection.transport.is_private and not live
            cpus = (self._own_cpus or 0) if is_alone else offered_cpus(connection)
            self._cpus = 2 * cpus + _WAITING_JOBS if any(view["auto"] for view in live) else cpus

    def watch(self, job: Job[Any]) -> Job[Any]:
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        with self._lock:
            if not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._follow, name="sexton_dask", daemon=True).start()
        return job

    def _follow(self) -> None:
        while True:
            before = self._cpus
            time.sleep(REFRESH_S)
            with self._lock:
                if not self._jobs:
                    self._is_watching = False
                    return
            self._refresh()
            if self._cpus > before:
                self._wake()

    def _wake(self) -> None:
        """Dask submits more whenever its callback gets a batch that has ended, if an empty one."""
        empty: Future[list[Any]] = Future()
        empty.set_result([])
        callbacks: set[Callable[[Any], object]] = {
            callback for job in self._jobs.copy() for callback in job._done_callbacks[1:2]
        }
        for callback in callbacks:
            callback(empty)
