"""A pool whose jobs run in the client, in the thread that submits them, for a debugger.

Nothing is pickled or contained, and every job has ended by the time `submit` returns. What needs
a controller is refused. What would only limit or record a job is passed over, with a warning.
"""

import copy
import os
import subprocess
import sys
import tempfile
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from itertools import count
from types import SimpleNamespace
from typing import Any, NoReturn, Self, TypeVar, Unpack, cast

from sexton.client import errors, options, results
from sexton.client.job import Job
from sexton.client.pilot import Pilot
from sexton.client.pool import Pool, Word, _name_of
from sexton.client.serialize.pool_context import Workers
from sexton.contain import rundir
from sexton.model import units
from sexton.model.jobs import Final, Options, Outcome, Reason
from sexton.worker import current

P = TypeVar("P", bound=Pool)
T = TypeVar("T")

# Held while a job runs. A job's directory and environment are the whole process's.
_turn = threading.RLock()


def _warn_unused(names: Sequence[str]) -> None:
    if names:
        text = f"an inline pool runs jobs in this process, and does not use {', '.join(names)}"
        warnings.warn(text, RuntimeWarning, stacklevel=4)


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"an inline pool runs jobs in this process, so it has no {what}; "
        "use inline=False or unset SEXTON_INLINE"
    )


class _Worker:
    """This process as the pool's one worker. All views share it."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self._is_started = self._is_shut = False
        self.failure: Exception | None = None  # of its start
        self.finalize: Callable[[], object] = lambda: None
        self.ids = count(1)
        self.undone: set[int] = set()  # the jobs that failed
        self.backend = SimpleNamespace(blobs=f"inline-{os.urandom(8).hex()}")

    def check(self) -> None:
        if self.failure:
            raise self.breakage()
        if self._is_shut:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def breakage(self) -> BaseException:
        error = errors.broken(f"the pool cannot go on: its initializer raised {self.failure!r}")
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
            raise self.breakage() from error
        if workers.finalizer:
            self.finalize = weakref.finalize(self, _run_finalizer, workers.finalizer, os.getpid())

    def stop(self) -> None:
        self._is_shut = True
        self.finalize()

    def ask(self, query: object) -> NoReturn:
        _refuse("controller to ask")

    def events(self) -> NoReturn:
        _refuse("events")


def _run_finalizer(finalizer: Callable[[], object], pid: int) -> None:
    try:
        if pid == os.getpid():
            finalizer()
    except Exception:
        print(f"sexton: a worker's finalizer failed:\n{traceback.format_exc()}", file=sys.stderr)


def _ends_the_program(error: BaseException) -> bool:
    """Ctrl-C and a debugger's `quit` are meant for the program, not for one job."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, KeyboardInterrupt) or (
        frame.f_globals.get("__name__") in ("bdb", "pdb")
    )


@contextmanager
def _surroundings(job_id: int, attempt: int, given: Options) -> Iterator[None]:
    """What a job would see in a worker. Those variables and the directory are then put back."""
    with tempfile.TemporaryDirectory(prefix="sexton-inline-") as scratch:
        env = dict(given.env) | {
            b"SEXTON_JOB": b"%d" % job_id,
            b"SEXTON_ATTEMPT": b"%d" % attempt,
            b"SEXTON_NODE": os.fsencode(rundir.node_name()),
            b"SEXTON_CPUS": units.show_amount(given.cpus).encode(),
            b"SEXTON_SCRATCH": os.fsencode(scratch),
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


class InlinePool(Pool):
    _worker: _Worker
    _turn: threading.RLock
    _is_nested = False  # it is a job's `current_pool()`

    def __repr__(self) -> str:
        return "<sexton.Pool, inline>"

    def _repr_html_(self) -> str:
        return "<div><b>sexton.Pool</b>: inline</div>"

    @property
    def _max_workers(self) -> int:
        return 1

    def options(self, **given: Unpack[options.Given]) -> Self:
        view = copy.copy(self)
        view._options = options.combine(self._options, given, self._worker.backend.blobs)
        if options.paths("files", given.get("files")) or view._options.fetch:
            _refuse("files or fetch")
        if view._options.nodes > 1:
            _refuse("second node")
        _warn_unused([name for name in ("timeout", "memory", "key") if given.get(name)])
        return view

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Job[Any]:
        return self._run(_name_of(fn), partial(self._call_as, fn, args, kwargs), is_call=True)

    def _function(self, fn: Any) -> Any:
        return fn

    def _call(self, name: str, function: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Any:
        return self._run(name, partial(self._call_as, function, args, kwargs), is_call=True)

    def _call_as(self, function: Any, args: Any, kwargs: Any, job: Job[Any]) -> Any:
        children = copy.copy(self)
        # With a turn of their own, as the call may wait for a thread that submits them.
        children._options, children._is_nested, children._turn = Options(), True, threading.RLock()
        running = current.Running(lambda *report: setattr(job, "_progress", report[-1]), "", "")
        running.attempt, running.pool = job.id, children
        outer, current.running = current.running, running
        try:
            return function(*args, **kwargs)
        finally:
            running.end()
            current.running = outer

    def command(
        self, argv_or_text: Sequence[Word] | Word, *, input: bytes | str | None = None
    ) -> Job[subprocess.CompletedProcess[bytes]]:
        argv = options.argv_of("the command", argv_or_text)
        data = input.encode() if isinstance(input, str) else input or b""

        def run(job: Job[Any]) -> Any:
            try:
                done = subprocess.run(argv, input=data, capture_output=True)
            except OSError as error:
                status = 127 if isinstance(error, FileNotFoundError) else 126
                done = subprocess.CompletedProcess(argv, status, b"", os.fsencode(str(error)))
            status = done.returncode
            reason: Reason | None = "signal" if status < 0 else "exit" if status else None
            job._reason = reason
            outcome = Outcome(returncode=status, stdout=done.stdout, stderr=done.stderr)
            final = Final(job.id, "failed" if reason else "done", reason, 1, outcome)
            return results.read_command(argv_or_text, job, final, "")

        words = argv[2:] if isinstance(argv_or_text, str | bytes) else argv
        return self._run(options.short_name(os.fsdecode(b" ".join(words))), run, is_call=False)

    def _run(self, name: str, attempt: Callable[[Job[Any]], Any], *, is_call: bool) -> Job[Any]:
        worker, given = self._worker, self._options
        with self._turn:
            worker.check()
            job: Job[Any] = Job(self._link, given.name or name, None, None)
            job._id = next(worker.ids)
            worker.undone.add(job.id)
            if failed := worker.undone.intersection(given.after):
                error = errors.JobError(f"{job._title()}: job {min(failed)} is not done")
                job._settle("failed", "dependency", Outcome(), None, error)
                return job
            for number in range(1, given.retries + 2):
                result, failure = self._attempt(job, number, attempt, is_call)
                if failure is None or worker.failure:
                    break
            if failure is None:
                worker.undone.remove(job.id)
                job._settle("done", None, Outcome(), result, None)
            else:
                job._settle("failed", job.reason or "exception", Outcome(), None, failure)
            return job

    def _attempt(
        self, job: Job[Any], number: int, run: Callable[[Job[Any]], Any], is_call: bool
    ) -> tuple[Any, BaseException | None]:
        with ExitStack() as stack:
            try:
                if is_call:
                    self._worker.start()
                stack.enter_context(_surroundings(job.id, number, self._options))
                return run(job), None
            except BaseException as error:
                if _ends_the_program(error):
                    raise
                return None, error

    def share(self, value: T) -> T:
        self._worker.check()
        return value

    def resize(self, max_workers: int) -> None:
        units.count("max_workers", max_workers, least=1, most=options.MAX_WORKERS)

    def restart_workers(self) -> None:
        """There is none to replace."""

    def workers(self) -> list[dict[str, Any]]:
        return []

    def nodes(self) -> list[dict[str, Any]]:
        return []

    def pilots(self) -> list[Pilot]:
        return []

    def jobs(self) -> list[Job[Any]]:
        return []  # as without a state directory, only those that have not ended

    def job(self, id: int) -> Job[Any]:
        raise errors.NoSuchJob(f"there is no job {id}: an inline pool keeps none that has ended")

    def add_pilot(self, engine: str, **given: Any) -> Pilot:
        _refuse("pilots")

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if not self._is_nested:
            self._worker.stop()

    def close(self, timeout: float | str | None = None) -> None:
        self.shutdown()

    def terminate_workers(self) -> None:
        self.shutdown()

    def kill_workers(self) -> None:
        self.shutdown()


@cache
def _inline_class(kind: type[Pool]) -> type[InlinePool]:
    """A user's subclass keeps its methods, and their `super()` leads to the inline ones."""
    if issubclass(kind, InlinePool):
        return kind
    return InlinePool if kind is Pool else type(kind.__name__, (kind, InlinePool), {})


def make_inline(pool: P, workers: Workers, **unused: object) -> P:
    _warn_unused([name for name, value in unused.items() if value])
    inline = cast(InlinePool, pool)
    inline.__class__ = _inline_class(cast(Any, type(pool)))
    inline._worker = _Worker(workers)
    inline._link = cast(Any, inline._worker)
    inline._options = Options()
    # One that a job makes must not wait for that job to end.
    parent = running.pool if (running := current.get()) else None
    inline._turn = parent._turn if isinstance(parent, InlinePool) else _turn
    return pool
