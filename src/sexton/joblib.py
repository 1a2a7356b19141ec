"""A backend for joblib, and so for scikit-learn. Importing this module registers it.

    import sexton.joblib

    with joblib.parallel_config(backend="sexton"):  # or backend="sexton", pool=sexton.connect()
        search.fit(X, y)

With no `pool`, each `Parallel` starts one of `n_jobs` CPUs, by default all, and ends it.
"""

from collections.abc import Callable
from typing import Any

import joblib
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase

from sexton.client.job import Job
from sexton.client.pool import Pool
from sexton.contain import capacity

__all__: list[str] = []


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = False

    def __init__(self, pool: Pool | None = None, **settings: Any) -> None:
        super().__init__(**settings)
        self._given = pool
        self._pool: Pool | None = None
        self._jobs: set[Job[Any]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Backend, ()  # a pool stays with the process that has it

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        # At 1, joblib would run the work in this process, though a pool was named for it.
        offered = max(2, self._given._offered()) if self._given else capacity.cpus()
        return max(1, offered + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **_: Any) -> int:
        self.parallel = parallel
        self._size = self.effective_n_jobs(n_jobs)
        return self._size

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Job[Any]:
        self._pool = self._pool or self._given or Pool(self._size)
        job = self._pool.submit(func)
        self._jobs.add(job)
        job.add_done_callback(self._jobs.discard)
        if callback:
            job.add_done_callback(callback)
        return job

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, job: Job[Any]) -> Any:
        return job.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        jobs = list(self._jobs)
        for job in jobs:
            job.cancel()
        if self._pool is not self._given:
            self.terminate()

    def terminate(self) -> None:
        pool, self._pool = self._pool, None
        if pool and pool is not self._given:
            pool.close()
        self.reset_batch_stats()


joblib.register_parallel_backend("sexton", _Backend)
