"""The Pool: a `concurrent.futures.Executor` for functions and commands."""

import copy
import os
import shlex
import subprocess
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from sexton.client import mapping, options, outcomes, parcels
from sexton.client.context import Surroundings
from sexton.client.job import Job
from sexton.client.link import Link
from sexton.client.parcels import Parcel
from sexton.client.pickling import Pickler
from sexton.client.stack import Stack
from sexton.contain import capacity
from sexton.model import units
from sexton.model.jobs import UNIT, Call, Command, Options, Task, Unsendable, Value
from sexton.model.messages import Submit
from sexton.worker import chunk
from sexton.worker.cancelled import Cancelled

P = ParamSpec("P")
T = TypeVar("T")
Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def _name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return name if isinstance(name, str) else type(function).__name__


def _unsendable(what: str, error: Exception) -> Unsendable:
    summary = options.short_name(f"{type(error).__name__}: {error}")
    trace = "".join(traceback.format_exception(error))[-(32 << 10) :]
    text = f"its {what} could not be pickled: {summary}\n{trace}"
    return Unsendable(text.encode(errors="backslashreplace").decode())


class Pool(Executor):
    """Runs functions and commands in processes of its own, and leaves none of them behind.

    It takes the arguments of `ProcessPoolExecutor`. `max_workers` is the number of CPUs to offer,
    by default those that affinity and cgroup allow. `mp_context` is accepted and unused.
    """

    __module__ = "sexton"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if max_workers is None:
            max_workers = capacity.cpus()
        # Dask and others read the size of an executor from this name.
        self._max_workers = units.count(
            "max_workers", max_workers, least=1, most=options.MOST_WORKERS
        )
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError("max_tasks_per_child must be an integer")
            units.count("max_tasks_per_child", max_tasks_per_child, least=1, most=2**53)
        self._options = Options()
        self._link = Link(Stack(self._max_workers * UNIT))
        self._pickler = Pickler(self._link.directory)
        # Views share the Pickler, so the pool lives for as long as any of them does.
        weakref.finalize(self._pickler, self._link.shutdown).atexit = False
        self._initializer: Parcel | None = None
        if initializer is not None:
            try:
                self._initializer = self._pickler.parcel((initializer, tuple(initargs)))
            except BaseException as error:
                self._link.close(0)
                error.add_note("sexton could not pickle the pool's initializer or its arguments")
                raise
        self._surroundings = Surroundings(
            self._initializer.value if self._initializer else None, max_tasks_per_child
        )

    def __repr__(self) -> str:
        return f"<sexton.Pool of {self._max_workers} CPUs>"

    def options(self, **given: Unpack[options.Given]) -> Self:
        """A view of the pool whose jobs get these options. Shutting it down shuts down the pool.

        name: shown in messages.
        cpus: how many of the pool's CPUs each job holds; 1 by default.
        timeout: a job that runs longer is stopped as by `cancel`, and raises `JobTimeout`.
        grace: the time from SIGTERM to SIGKILL; 5 s by default.
        retries: how often a job that failed runs again.
        env: variables to add to the client's.
        cwd: the directory to run in.
        """
        view = copy.copy(self)
        view._options = options.combine(self._options, given, self._max_workers * UNIT)
        return view

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        return self._call(_name_of(fn), self._function(fn), args, kwargs)

    def _function(self, fn: Callable[..., Any]) -> tuple[Value, bool, Parcel | None] | Unsendable:
        try:
            return self._pickler.function(fn)
        except Exception as error:
            return _unsendable("function", error)

    def _call(
        self,
        name: str,
        function: tuple[Value, bool, Parcel | None] | Unsendable,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Job[Any]:
        task: Task
        holds = None
        if isinstance(function, Unsendable):
            task = function
        else:
            try:
                arguments, parcel = self._pickler.arguments(args, kwargs)
                task = Call(function[0], arguments, function[1])
                holds = function[2], parcel, self._initializer
            except Exception as error:
                task = _unsendable("arguments", error)
        job: Job[Any] = Job(self._link, self._options.name or name, outcomes.read_call, holds)
        self._link.submit(job, self._surroundings.now(), Submit(task, self._options))
        return job

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """As in the standard library. With `buffersize`, only so many jobs are submitted ahead."""
        mapping.check(chunksize, buffersize)
        self._link.check()
        items: Iterator[tuple[Any, ...]] = zip(*iterables, strict=False)
        name = _name_of(fn)
        if chunksize > 1:
            fn, items = partial(chunk.run, fn), mapping.chunks(items, chunksize)  # type: ignore[assignment]
        submit = partial(self._call, name, self._function(fn), kwargs={})
        return mapping.results(submit, items, timeout, buffersize, chunksize > 1)

    def command(
        self, argv_or_text: Sequence[Word] | Word, *, input: bytes | str | None = None
    ) -> Job[subprocess.CompletedProcess[bytes]]:
        """Runs a list as a program and its arguments, or text through /bin/sh.

        `input` is its stdin, which is otherwise /dev/null. A status other than 0 raises
        `CommandFailed`.
        """
        self._link.check()
        if isinstance(argv_or_text, str | bytes):
            argv = [b"/bin/sh", b"-c", options.os_text("the command", argv_or_text)]
            name = os.fsdecode(argv[2])
        else:
            words = [argv_or_text] if isinstance(argv_or_text, os.PathLike) else argv_or_text
            argv = [options.os_text("an argument", word) for word in words]
            name = shlex.join(map(os.fsdecode, argv))
        if not argv or not argv[0]:
            raise ValueError("the command is empty, but needs at least a program")
        options.check_size("the command", argv)
        parcel = None
        if input is not None:
            data = memoryview(input.encode() if isinstance(input, str) else input)
            parcel = parcels.of_bytes(data, self._link.directory)
        name = self._options.name or options.short_name(name)
        job: Job[Any] = Job(self._link, name, partial(outcomes.read_command, argv_or_text), parcel)
        message = Submit(Command(argv, parcel.value if parcel else None), self._options)
        self._link.submit(job, self._surroundings.now(), message)
        return job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As in the standard library. `cancel_futures` touches only jobs that have not begun."""
        self._link.shutdown()
        if cancel_futures:
            self._link.stop("withdraw", None)
        if wait:
            self._link.join()

    def close(self, timeout: float | str | None = None) -> None:
        """Cancels every job, kills what is left at the timeout, and returns once all is gone."""
        self._link.close(None if timeout is None else units.seconds("timeout", timeout))

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        if exc_val is not None and isinstance(exc_val, KeyboardInterrupt | Cancelled):
            self.close()
            return
        try:
            self.shutdown()
        except (KeyboardInterrupt, Cancelled):
            self.close()
            raise
