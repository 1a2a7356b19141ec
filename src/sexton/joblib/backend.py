"""What joblib calls.

joblib shares one backend among all the `Parallel`s of a block, and does not say for which of them
it calls `terminate`. So each `Parallel` is handed a backend of its own, which shares the pools.
"""

from collections.abc import Callable
from concurrent.futures import Future
from functools import wraps
from typing import Any

import joblib
from joblib._parallel_backends import FallbackToBackend, SequentialBackend
from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, get_active_backend

from sexton.client import options
from sexton.client.dask import without_key
from sexton.client.inline import InlineRunner
from sexton.client.pool import Pool
from sexton.contain import capacity
from sexton.joblib.arrays import DefaultMode
from sexton.joblib.batches import Batches
from sexton.joblib.pools import PoolInUse, Pools, WorkerSpec
from sexton.model import units

_IDLE_S = 300  # as loky's


def _local_cpus() -> int:
    return min(capacity.cpus(), int(joblib.cpu_count()))


def _checked(pool: object) -> Pool | None:
    if pool is None or isinstance(pool, Pool):
        return pool
    raise TypeError(f"pool is a {type(pool).__name__}, but must be a sexton.Pool")


class _Backend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    __module__ = "sexton.joblib"

    default_n_jobs = -1
    supports_retrieve_callback = True
    supports_inner_max_num_threads = True

    def __init__(
        self,
        pool: Pool | None = None,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self.parallel: Any = None
        self._given = _checked(pool)
        self._settings = settings
        self._idle_s: float = _IDLE_S
        self._pools = Pools()
        self._pool: PoolInUse | None = None  # from `configure` to `terminate`, as is the next
        self._batches: Batches | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Backend, ()  # a pool stays with the process that has it

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        n_jobs = n_jobs or self.default_n_jobs
        if n_jobs > 0:
            return n_jobs
        # At 1, joblib would run the work in this process, though a pool was named for it.
        offered = max(2, self._given._max_workers) if self._given else _local_cpus()
        return max(1, offered + 1 + n_jobs)

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **settings: Any) -> int:
        if parallel is not self.parallel:
            raise FallbackToBackend(self._for(parallel, settings))
        settings = self._settings | settings
        if "timeout" in settings:
            remedy = "give it to Parallel, or use idle_worker_timeout"
            raise ValueError(f"the backend takes no timeout; {remedy}")
        size = self.effective_n_jobs(n_jobs)
        if size == 1:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        idle = settings.get("idle_worker_timeout")
        self._idle_s = _IDLE_S if idle is None else units.seconds("idle_worker_timeout", idle)
        spec = self._spec(size, settings)
        if isinstance(spec.given._runner, InlineRunner) if spec.given else options.is_inline(None):
            self._initialize_inline(spec)
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        self.terminate()  # joblib does not after a call that failed to begin
        self._pool = self._pools.acquire(spec, size)
        pool = self._pool.pool
        view = pool._view(without_key(pool._options, "joblib"))
        self._batches = Batches(view, parallel, size, settings)
        return size

    def _for(self, parallel: Any, settings: dict[str, Any]) -> "_Backend":
        own = object.__new__(type(self))
        own.__dict__.update(vars(self), parallel=parallel, _pool=None, _batches=None)
        own._given = _checked(settings.get("pool", self._given))
        active = get_active_backend()[0]
        if not self._pools.blocks and isinstance(active, _Backend):
            own._pools = active._pools  # `Parallel(backend="sexton")` inside a block
        return own

    def _spec(self, n_jobs: int, settings: dict[str, Any]) -> WorkerSpec:
        initializer, threads = settings.get("initializer"), self.inner_max_num_threads
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if threads is not None:
            units.count("inner_max_num_threads", threads, least=1)
        share = max(1, _local_cpus() // n_jobs)
        # On a given pool, threads follow the view's `cpus` unless they were chosen.
        env = self._prepare_worker_env(n_jobs) if threads or not self._given else {}
        initargs = tuple(settings.get("initargs") or ())
        return WorkerSpec(self._given, min(share, threads or share), env, initializer, initargs)

    def _initialize_inline(self, spec: WorkerSpec) -> None:
        done = self._pools.initialized_inline
        if not any(spec.matches(each) for each in done):
            done.append(spec)
            pool = spec.given or Pool(inline=True)
            pool.submit(spec.initializer or int, *spec.initargs).result()

    def start_call(self) -> None:
        if self._batches:
            self._batches.begin_call()

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future[Any]:
        assert self._batches
        return self._batches.submit(func, callback)

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        if self._batches:
            self._batches.abort()

    def terminate(self) -> None:
        batches, self._batches = self._batches, None
        pool, self._pool = self._pool, None
        try:
            if batches:
                batches.close()
        finally:
            if pool:
                self._pools.release(pool, self._idle_s)
            self.reset_batch_stats()


def install_hooks() -> None:
    """joblib does not tell a backend when a `parallel_config` block begins and ends, nor whether
    the user chose `mmap_mode`. These hooks find out, and its other backends work as before.
    """
    default = joblib.parallel.default_parallel_config["mmap_mode"]
    if isinstance(default.default_value, DefaultMode):
        return
    object.__setattr__(default, "default_value", DefaultMode(default.default_value))
    block = joblib.parallel.parallel_config
    begin, end = block.__init__, block.unregister

    @wraps(begin)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, *args, **kwargs)
        if isinstance(backend := self.parallel_config["backend"], _Backend):
            self._release_sexton_workers = backend._pools.hold()

    @wraps(end)
    def unregister(self: Any) -> None:
        end(self)
        if release := vars(self).pop("_release_sexton_workers", None):
            release()

    block.__init__, block.unregister = __init__, unregister
