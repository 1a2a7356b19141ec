"""`multiprocessing.Pool` on sexton: `from sexton.multiprocessing import Pool`.

The standard library's class cuts the chunks, gathers the results and checks the arguments. Only its
processes and its threads are replaced.
"""

import atexit
import multiprocessing.pool
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import wait
from functools import partial
from multiprocessing import TimeoutError
from multiprocessing.pool import CLOSE, RUN, TERMINATE, AsyncResult
from queue import SimpleQueue
from typing import Any

from sexton.client.errors import PicklingFailed
from sexton.client.job import Job
from sexton.client.options import function_name
from sexton.client.pool import Pool as SextonPool

__all__ = ["AsyncResult", "Pool", "TimeoutError"]

# How many tasks may be submitted and not have ended, so that an endless `imap` takes no more room.
_AHEAD = 256

# The number of its result, its place in that, a function, its arguments and its keywords.
_PoolTask = tuple[int, int, Callable[..., Any], tuple[Any, ...], dict[str, Any]]
_CHUNK_FUNCTIONS = ("mapstar", "starmapstar")


class _Submitter(threading.Thread):
    def __init__(self, pool: SextonPool, is_own: bool, results: dict[int, Any]) -> None:
        super().__init__(name="sexton multiprocessing", daemon=True)
        self.queue: SimpleQueue[tuple[Iterable[_PoolTask], Any] | None] = SimpleQueue()
        self._pool, self._is_own, self._results = pool, is_own, results
        self._changed = threading.Condition()
        self._jobs: set[Job[Any]] = set()  # whose results have not been passed on
        self._most = _AHEAD + 2 * pool._max_workers
        self._is_terminated = False

    def run(self) -> None:
        for tasks, set_length in iter(self.queue.get, None):
            count = 0
            for task in tasks:
                with self._changed:
                    self._changed.wait_for(lambda: len(self._jobs) < self._most)
                count += 1
                self._submit(*task)
                if self._is_terminated and set_length:  # its input may be endless
                    break
            if set_length:
                set_length(count)

    def _submit(
        self, number: int, place: int, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        try:
            if function_name(function) == "_helper_reraises_exception":  # the input has raised
                function(*args)
            is_chunk = function_name(function) in _CHUNK_FUNCTIONS and args
            view = self._pool.options(name=function_name(args[0][0])) if is_chunk else self._pool
            with self._changed:
                if self._is_terminated:
                    raise ValueError("the pool was terminated before the task had run")
                self._jobs.add(job := view.submit(function, *args, **kwargs))
        except Exception as error:
            self._pass_on(number, place, False, error)
        else:
            job.add_done_callback(partial(self._on_done, number, place))

    def _on_done(self, number: int, place: int, job: Job[Any]) -> None:
        try:
            if job.cancelled():
                self._pass_on(number, place, False, ValueError(f"{job._title()} was terminated"))
            elif (error := job.exception()) is None:
                self._pass_on(number, place, True, job.result())
            elif isinstance(error, PicklingFailed) and job.attempts:
                encoding = multiprocessing.pool.MaybeEncodingError(error, job.name)  # type: ignore[attr-defined]
                self._pass_on(number, place, False, encoding)
            else:
                self._pass_on(number, place, False, error)
        finally:
            with self._changed:
                self._jobs.discard(job)
                self._changed.notify_all()

    def _pass_on(self, number: int, place: int, is_success: bool, value: object) -> None:
        if result := self._results.get(number):
            result._set(place, (is_success, value))

    def terminate(self) -> None:
        with self._changed:
            self._is_terminated, jobs = True, list(self._jobs)
        self.queue.put(None)
        for job in jobs:
            job.cancel()
        if self._is_own:
            self._pool.close()
        wait(jobs)

    def finish(self) -> None:
        if not self._is_terminated:  # or it may be stuck in the user's iterator
            self.join()
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs)
        if self._is_own:
            self._pool.shutdown()


class Pool(multiprocessing.pool.Pool):
    """Takes the place of `multiprocessing.Pool`, and has its arguments and its methods.

    With `pool`, a `sexton.Pool` or a view of one, the tasks run there, and that pool stays open.
    `context` is ignored.
    """

    _state = "INIT"

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: object = None,
        *,
        pool: SextonPool | None = None,
    ) -> None:
        self._pool: list[None] = []  # its length decides the size of the chunks
        if processes is not None and processes < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None:
            if not isinstance(maxtasksperchild, int) or maxtasksperchild <= 0:
                raise ValueError("maxtasksperchild must be a positive int or None")
            if pool:
                raise ValueError("with pool=, give max_tasks_per_child to that pool")
        if is_own := pool is None:
            pool = SextonPool(
                processes, None, initializer, initargs, max_tasks_per_child=maxtasksperchild
            )
        elif initializer is not None:
            pool = pool.options(initializer=initializer, initargs=initargs)
        self._pool = [None] * (processes or pool._max_workers)
        self._cache: dict[int, Any] = {}
        self._submitter = _Submitter(pool, is_own, self._cache)
        self._taskqueue = self._submitter.queue
        self._taskqueue_buffersize_semaphores: set[Any] = set()  # for Python 3.15
        self._submitter.start()
        self._state = RUN
        # As with the standard library's daemons, the exit does not wait for its tasks.
        self._terminate = weakref.finalize(self, self._submitter.terminate)
        atexit.register(self._terminate)

    def __del__(self) -> None:
        """`_terminate` follows."""

    def close(self) -> None:
        """Takes no more tasks."""
        if self._state == RUN:
            self._state = CLOSE
            self._taskqueue.put(None)

    def terminate(self) -> None:
        """Cancels its tasks, and returns once all their processes are gone."""
        self._state = TERMINATE
        self._terminate()
        atexit.unregister(self._terminate)

    def join(self) -> None:
        """Waits for its tasks. `close` or `terminate` must come first."""
        if self._state == RUN:
            raise ValueError("Pool is still running")
        self._submitter.finish()
