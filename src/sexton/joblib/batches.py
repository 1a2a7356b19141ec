"""Runs the batches of one `Parallel` as jobs.

Every batch ends in a call of joblib's callback, also one that could not be submitted. Otherwise
joblib would wait for it for ever.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from joblib.externals.loky.process_executor import TerminatedWorkerError

from sexton.client import errors
from sexton.client.dask import REFRESH_S
from sexton.client.job import Job
from sexton.client.options import function_name
from sexton.client.pool import Pool
from sexton.contain.sweep import STUCK_AFTER_S
from sexton.joblib import maps
from sexton.joblib.arrays import ArraySender, BatchSubmit


class WorkerCrashed(errors.JobCrashed, TerminatedWorkerError):  # type: ignore[misc]
    """Also caught by code that was written for joblib's default backend."""


@dataclass
class _QueuedBatch:
    calls: Callable[[], Any]
    future: Future[Any] = field(default_factory=Future)
    is_stale: bool = False  # its `Parallel` has given up on it


class Batches:
    def __init__(self, pool: Pool, parallel: Any, n_jobs: int, settings: dict[str, Any]) -> None:
        self._pool = pool
        self._parallel = parallel
        self._n_jobs = n_jobs
        self._wants_all = parallel is not None and parallel.n_jobs == -1
        self._arrays = ArraySender(pool, settings)
        self._lock = threading.RLock()
        self._waiting: deque[_QueuedBatch] = deque()
        self._running: dict[Job[Any], _QueuedBatch] = {}
        self._pool_size = 0
        self._counted_at = -REFRESH_S
        self._dispatched_for = n_jobs  # workers, for each of which joblib keeps batches ahead

    def begin_call(self) -> None:
        self._arrays.forget()
        self._dispatched_for = self._n_jobs

    def submit(self, calls: Callable[[], Any], callback: Any) -> Future[Any]:
        batch = _QueuedBatch(calls)
        if callback:
            batch.future.add_done_callback(callback)
        self._waiting.append(batch)
        self._start_waiting()
        return batch.future

    def _size(self) -> int:
        if time.monotonic() - self._counted_at > REFRESH_S:
            self._pool_size, self._counted_at = int(self._pool._max_workers), time.monotonic()
        return self._pool_size

    def _has_room(self) -> bool:
        """A pool that is larger than `n_jobs` would run all that joblib dispatches ahead."""
        return self._wants_all or len(self._running) < self._n_jobs or self._size() <= self._n_jobs

    def _start_waiting(self) -> None:
        while True:
            # joblib's callback takes joblib's lock, so it is never called with this one held.
            with self._lock:
                if not (self._waiting and self._has_room()):
                    return
                batch = self._waiting.popleft()
                try:
                    view = self._named_for(batch)
                    with self._arrays.reducing() as sent:
                        job = view.submit(maps.run_batch, sent.id, maps.host(), batch.calls)
                    self._running[job] = batch
                    then = partial(job.add_done_callback, partial(self._on_end, sent))
                except Exception as error:
                    then = partial(batch.future.set_exception, error)
            then()

    def _named_for(self, batch: _QueuedBatch) -> Pool:
        calls = getattr(batch.calls, "items", None)
        name = self._pool._options.name or function_name(calls[0][0] if calls else batch.calls)
        return self._pool.options(name=name)

    def _on_end(self, sent: BatchSubmit, job: Job[Any]) -> None:
        with self._lock:
            batch = self._running.pop(job)
            if batch.is_stale:
                return
            if is_resent := sent.lacked_a_file(job):
                self._arrays.sends_copies = True
                self._waiting.appendleft(batch)
        self._start_waiting()
        if is_resent:
            return
        try:
            results, writes = job.result()
            sent.apply(writes)
        except BaseException as error:
            batch.future.set_exception(_for_joblib(error, job))
        else:
            batch.future.set_result(results)
            self._follow_growth()

    def _follow_growth(self) -> None:
        """joblib dispatches one batch for each that ends, so a pool that grew needs more."""
        parallel = self._parallel
        if self._wants_all and parallel.pre_dispatch == "2 * n_jobs":
            more = max(0, self._size() - self._dispatched_for)
            self._dispatched_for += more
            for _ in range(2 * more):
                with parallel._lock:
                    if parallel._original_iterator is not None and not parallel._aborting:
                        parallel.dispatch_next()

    def abort(self) -> None:
        """Returns once the jobs are gone, so that none writes into a map after the error."""
        with self._lock:
            self._waiting.clear()
            jobs = list(self._running)
            for job, batch in self._running.items():
                batch.is_stale = True
                job.cancel()
        wait(jobs, self._pool._options.grace_s + STUCK_AFTER_S)

    def close(self) -> None:
        try:
            self.abort()
        finally:
            self._arrays.close()


def _for_joblib(error: BaseException, job: Job[Any]) -> BaseException:
    if type(error) is not errors.JobCrashed or job.reason == "exception":
        return error
    crash = WorkerCrashed(*error.args)
    crash.__dict__.update(vars(error))
    crash.__cause__ = error.__cause__
    return crash
