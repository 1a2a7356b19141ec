"""The pools that a backend runs batches on. They last while a block or a `Parallel` needs them."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sexton.client.pool import Pool
from sexton.client.runner import ConnectedRunner


class WorkerSpec(NamedTuple):
    """Two `Parallel`s share workers if they agree in all of this."""

    given: Pool | None
    cpus: int  # of each job, on a pool of our own
    env: dict[str, str]
    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]

    def matches(self, other: "WorkerSpec") -> bool:
        try:
            return self == other
        except Exception:  # as when arrays are compared
            return False


@dataclass(eq=False)
class PoolInUse:
    spec: WorkerSpec
    pool: Pool
    n_jobs: int
    users: int = 0
    timer: threading.Timer | None = field(default=None, repr=False)


class _OwnPool(Pool):
    _starts_workers_ahead = False  # they would lack the batches' environment


def runner_of(pool: Pool) -> ConnectedRunner:
    """Batches never run on an inline pool."""
    assert isinstance(pool._runner, ConnectedRunner)
    return pool._runner


def _initialize(*steps: tuple[Callable[..., object] | None, tuple[Any, ...]]) -> None:
    for function, args in steps:
        if function:
            function(*args)


def _open(spec: WorkerSpec, n_jobs: int) -> Pool:
    own_step = spec.initializer, spec.initargs
    if spec.given is None:
        # With an initializer, even one that does nothing, idle workers stay as long as loky's.
        pool = _OwnPool(n_jobs * spec.cpus, None, _initialize, [own_step], inline=False)
        return pool.options(cpus=spec.cpus, env=spec.env)
    view = spec.given.options(env=spec.env)
    if spec.initializer:
        runner = runner_of(view)
        if runner.is_nested:
            raise ValueError(
                "the jobs of current_pool() get their parent's initializer, so joblib's cannot "
                "run there; give it to the outer pool"
            )
        steps = (runner.workers.initializer, tuple(runner.workers.initargs)), own_step
        workers = runner.workers._replace(initializer=_initialize, initargs=steps)
        return view._view(view._options, runner.with_workers(workers))
    return view


class Pools:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.blocks = 0  # the `parallel_config` blocks that hold it
        self._open: list[PoolInUse] = []
        self.initialized_inline: list[WorkerSpec] = []

    def hold(self) -> Callable[[], None]:
        """Keeps idle pools open until the returned function is called."""
        with self._lock:
            self.blocks += 1
        return self._end_block

    def _end_block(self) -> None:
        with self._lock:
            self.blocks -= 1
            unheld = [] if self.blocks else self._open.copy()
        self._close_idle(unheld)

    def acquire(self, spec: WorkerSpec, n_jobs: int) -> PoolInUse:
        with self._lock:
            usable = (each for each in self._open if not runner_of(each.pool).connection.broken)
            found = next((each for each in usable if each.spec.matches(spec)), None)
            if found is None:
                self._close_idle(self._open.copy())
                self._open.append(found := PoolInUse(spec, _open(spec, n_jobs), n_jobs))
            elif n_jobs > found.n_jobs or (n_jobs < found.n_jobs and not found.users):
                if spec.given is None:
                    found.pool.resize(n_jobs * spec.cpus)
                found.n_jobs = n_jobs
            if found.timer:
                found.timer.cancel()
            found.users += 1
            return found

    def release(self, used: PoolInUse, idle_timeout_s: float) -> None:
        with self._lock:
            used.users -= 1
            if self.blocks and not used.users:
                used.timer = threading.Timer(idle_timeout_s, self._close_idle, [[used]])
                used.timer.name, used.timer.daemon = "sexton_joblib", True
                used.timer.start()
                return
        self._close_idle([used])

    def _close_idle(self, candidates: list[PoolInUse]) -> None:
        with self._lock:  # so that the end of a block also waits for a timer that is closing one
            for each in candidates:
                if not each.users and each in self._open:
                    self._open.remove(each)
                    if each.timer:
                        each.timer.cancel()
                    if each.spec.given is None:
                        each.pool.close()
