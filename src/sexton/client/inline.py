"""A pool whose jobs run in the client, in the thread that submits them, for a debugger.

Nothing is pickled or contained, and every job has ended by the time `submit` returns. What needs
a controller is refused. What would only limit or record a job is passed over, with a warning.
"""

import copy
import os
import subprocess
import sys
import tempfile
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from itertools import count
from threading import RLock
from typing import Any, NoReturn, Self

from sexton.client import inline_handles, options, results
from sexton.client.actor import Actor
from sexton.client.errors import JobError, NoSuchJob, broken
from sexton.client.feeders import Feeders
from sexton.client.job import Job
from sexton.client.runner import CallArguments
from sexton.client.stream import Stream
from sexton.client.worker_options import WorkerOptions
from sexton.contain import rundir
from sexton.model import units
from sexton.model.jobs import Final, Options, Outcome, Reason
from sexton.protocol import client as cp
from sexton.worker import coroutines, current

_MakePool = Callable[["InlineRunner"], object]

# Held while a job runs. A job's directory and environment are the whole process's.
_process_lock = RLock()


def _warn_unused(given: Mapping[str, object]) -> None:
    if names := [name for name, value in given.items() if value]:
        text = f"an inline pool runs jobs in this process, and does not use {', '.join(names)}"
        warnings.warn(text, RuntimeWarning, stacklevel=4)


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"an inline pool runs jobs in this process, so it has no {what}; "
        "use inline=False or unset SEXTON_INLINE"
    )


class _InlineWorker:
    """This process as the pool's one worker. The pools of its jobs share it."""

    def __init__(self, workers: WorkerOptions) -> None:
        self.origin = f"inline-{os.urandom(8).hex()}"
        self.ids = count(1)
        self.not_done: set[int] = set()  # the jobs that run, or have failed
        self.failure: Exception | None = None  # of its start
        self._workers = workers
        self._views: list[_InlineWorker] = []
        self._is_started = self._is_shut = False
        self._finalize: Callable[[], object] | None = None

    def with_hooks(self, hooks: Mapping[str, Any]) -> "_InlineWorker":
        other = _InlineWorker(self._workers.with_hooks(hooks))
        other.origin, other.ids, other.not_done = self.origin, self.ids, self.not_done
        self._views.append(other)
        return other

    def check(self) -> None:
        if self.failure:
            raise self._broken()
        if self._is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def _broken(self) -> BaseException:
        error = broken(f"the pool cannot go on: its initializer raised {self.failure!r}")
        error.__cause__ = self.failure
        return error

    def start(self) -> None:
        if self._is_started:
            return
        self._is_started, workers = True, self._workers
        try:
            for name in workers.preload or ():
                import_module(name)
            if workers.initializer:
                workers.initializer(*workers.initargs)
        except Exception as error:
            self.failure = error
            raise self._broken() from error
        if workers.finalizer:
            self._finalize = weakref.finalize(self, _run_finalizer, workers.finalizer, os.getpid())

    def stop(self) -> None:
        self._is_shut = True
        for view in self._views:
            view.stop()
        if self._finalize:
            self._finalize()


def _run_finalizer(finalizer: Callable[[], object], pid: int) -> None:
    try:
        if pid == os.getpid():
            finalizer()
    except Exception:
        print(f"sexton: a worker's finalizer failed:\n{traceback.format_exc()}", file=sys.stderr)


def _ends_the_program(error: BaseException) -> bool:
    """Ctrl-C and a debugger's `quit` are meant for the program, not for one job."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    in_debugger = frame.f_globals.get("__name__") in ("bdb", "pdb")
    return in_debugger or isinstance(error, KeyboardInterrupt)


@contextmanager
def _job_environment(job_id: int, attempt: int, given: Options) -> Iterator[None]:
    """What a job would see in a worker. Those variables and the directory are then put back."""
    with tempfile.TemporaryDirectory(prefix="sexton-inline-") as directory:
        os.mkdir(scratch := f"{directory}/scratch", 0o700)
        env = dict(given.env) | {
            b"SEXTON_JOB": b"%d" % job_id,
            b"SEXTON_ATTEMPT": b"%d" % attempt,
            b"SEXTON_NODE": os.fsencode(rundir.node_name()),
            b"SEXTON_CPUS": units.show_amount(given.cpus).encode(),
            b"SEXTON_SCRATCH": os.fsencode(scratch),
            b"SEXTON_RESULT": os.fsencode(f"{directory}/result"),
        }
        before, cwd = {name: os.environb.get(name) for name in env}, os.getcwd()
        try:
            os.environb.update(env)
            os.chdir(given.cwd or cwd)
            yield
        finally:
            for name, value in before.items():
                if value is None:
                    os.environb.pop(name, None)
                else:
                    os.environb[name] = value
            os.chdir(cwd)


class _InlineCall(current.Running):
    """What `report` and `current_pool` find while a call runs."""

    def __init__(self, job: Job[Any], pool: object, children_lock: RLock) -> None:
        super().__init__(lambda *report: job._on_progress(report[-1]), "", "")
        self.attempt, self.pool, self.children_lock = job.id, pool, children_lock


class InlineRunner:
    """Takes the place of a `ConnectedRunner`."""

    cpus = dask = None
    keeps_params = False

    def __init__(
        self, worker: _InlineWorker, lock: RLock, make_pool: _MakePool, *, is_nested: bool = False
    ) -> None:
        self.origin, self.check = worker.origin, worker.check
        self.feeders = Feeders()
        self._worker = worker
        self._lock = lock
        self._make_pool = make_pool
        self._is_nested = is_nested  # it is a job's `current_pool()`

    def check_options(self, wanted: Options, given: Mapping[str, Any]) -> None:
        if options.paths("files", given.get("files")) or wanted.fetch:
            _refuse("files or fetch")
        if wanted.nodes > 1:
            _refuse("second node")
        if wanted.mpi:
            _refuse("MPI ranks")
        if wanted.after_groups or wanted.after_each:
            _refuse("groups to come after")
        unused = ("timeout", "memory", "key", "stdout", "stderr", "max_fails", "cache")
        _warn_unused({name: given.get(name) for name in (*unused, "pin", "requeue_on")})

    def with_hooks(self, hooks: Mapping[str, Any]) -> Self:
        view = copy.copy(self)
        view._worker = self._worker.with_hooks(hooks)
        view.check = view._worker.check
        return view

    def function(self, value: Any, cache: bool = False) -> Any:
        return value

    share = function

    def pinned(self) -> Self:
        return self

    def wait(self, wait: Callable[[float | None], bool], timeout_s: float | None) -> bool:
        return wait(timeout_s)

    def can_pickle(self, args: object) -> bool:
        return True

    def call(
        self, name: str, function: Any, args: Any, kwargs: Any, given: Options, *_: Any, **__: Any
    ) -> Job[Any]:
        inputs: list[Job[Any]] = []
        args, kwargs = inline_handles.with_results((args, kwargs), self.origin, inputs)

        def attempt(job: Job[Any], number: int) -> Any:
            if any(each.state != "done" for each in inputs):
                job._inputs, job._reason = inputs, "dependency"
                raise results.of_dependency(job, f"{job._title()}: an argument is not done")
            self._worker.start()
            # Its jobs have a lock of their own, as it may wait for a thread that submits them.
            lock = RLock()
            children = InlineRunner(self._worker, lock, self._make_pool, is_nested=True)
            with _job_environment(job.id, number, given):
                running = _InlineCall(job, self._make_pool(children), lock)
                outer, current.running = current.running, running
                try:
                    return coroutines.finish(function(*args, **kwargs))
                finally:
                    children.feeders.stop()
                    running.end()
                    current.running = outer

        return self._run(name, given, attempt)

    def actor(
        self, name: str, cls: Any, methods: Any, call: CallArguments, given: Options, _: Any
    ) -> Actor:
        return inline_handles.InlineActor(self, name, cls, call, given).handle(methods)

    def stream(
        self, name: str, fn: Any, call: CallArguments, given: Options, _: Any
    ) -> Stream[Any]:
        started = self.call(name, fn, *call, given)
        return inline_handles.InlineStream(started)

    def command(
        self, name: str, argv: list[bytes], args: Any, stdin: bytes | None, given: Options, _: Any
    ) -> Job[Any]:
        def attempt(job: Job[Any], number: int) -> Any:
            with _job_environment(job.id, number, given):
                try:
                    done = subprocess.run(argv, input=stdin or b"", capture_output=True)
                except OSError as error:
                    status = 127 if isinstance(error, FileNotFoundError) else 126
                    done = subprocess.CompletedProcess(argv, status, b"", os.fsencode(str(error)))
            status = done.returncode
            reason: Reason | None = "signal" if status < 0 else "exit" if status else None
            job._reason = reason
            outcome = Outcome(returncode=status)
            final = Final(job.id, "failed" if reason else "done", reason, 1, outcome)
            return results.command_result(args, job, final, done.stdout, done.stderr)

        return self._run(name, given, attempt)

    def _run(self, name: str, given: Options, attempt: Callable[[Job[Any], int], Any]) -> Job[Any]:
        worker = self._worker
        with self._lock:
            worker.check()
            job: Job[Any] = Job(None, self.origin, given.name or name, None, None)
            job._on_accepted(next(worker.ids))
            worker.not_done.add(job.id)
            if failed := worker.not_done.intersection(given.after):
                error = JobError(f"{job._title()}: job {min(failed)} is not done")
                job._set_final("failed", "dependency", error)
                return job
            for number in count(1):
                try:
                    result = attempt(job, number)
                    break
                except BaseException as failure:
                    if _ends_the_program(failure):
                        raise
                    if worker.failure or number > given.retries:
                        job._set_final("failed", job.reason or "exception", failure)
                        return job
            worker.not_done.remove(job.id)
            job._set_final("done", None, result=result)
            return job

    def ask(self, query: cp.Query) -> Any:
        if not isinstance(query, cp.ListNodes | cp.ListWorkers):
            _refuse("controller to ask")
        return []

    def events(self) -> NoReturn:
        _refuse("events")

    def add_pilot(self, engine: str, given: object) -> NoReturn:
        _refuse("pilots")

    def overview(self) -> str:
        return "inline"

    def job(self, job_id: int) -> NoReturn:
        raise NoSuchJob(f"there is no job {job_id}: an inline pool keeps none that has ended")

    def jobs(self, group: str | None = None) -> list[Any]:
        return []  # as without a state directory, only those that have not ended

    pilots = jobs

    def restart_workers(self, *_: object) -> None:
        """There is none to replace, or to add."""

    resize = restart_workers

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        """The rest of a slow input runs now, even without `wait`: no other thread runs jobs."""
        if not cancel_futures:
            self.feeders.finish()
        self.close()

    def abandon_streams(self) -> None:
        """They run only while they are read."""

    def close(self, *_: object, **__: object) -> None:
        self.feeders.stop()
        if not self._is_nested:
            self._worker.stop()

    end_workers = close


def start_inline(
    workers: WorkerOptions, make_pool: _MakePool, unused: dict[str, Any]
) -> InlineRunner:
    _warn_unused(unused)
    # A pool that a job makes must not wait for that job to end.
    running = current.get()
    lock = running.children_lock if isinstance(running, _InlineCall) else _process_lock
    return InlineRunner(_InlineWorker(workers), lock, make_pool)
