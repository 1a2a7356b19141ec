"""The Pool: a `concurrent.futures.Executor` for functions and commands."""

import copy
import os
import shlex
import subprocess
import time
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from sexton.client import errors, mapping, options, outcomes, parcels, pilot_options, setups
from sexton.client.context import Surroundings
from sexton.client.job import Job, StoredJob
from sexton.client.link import Link
from sexton.client.parcels import Parcel
from sexton.client.pickling import Pickler
from sexton.client.pilot import Pilot, end_all
from sexton.client.stack import Backend, private_backend
from sexton.contain import capacity
from sexton.model import requests as r
from sexton.model import units
from sexton.model.jobs import Call, Command, Options, Task, Unsendable, Value
from sexton.model.nodes import Settings
from sexton.worker import chunk
from sexton.worker.cancelled import Cancelled

P = ParamSpec("P")
T = TypeVar("T")
_MOST_NEEDS = 1000
Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def _name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return options.short_name(name if isinstance(name, str) else type(function).__name__)


def _unsendable(what: str, error: Exception) -> Unsendable:
    summary = options.short_name(f"{type(error).__name__}: {error}")
    trace = "".join(traceback.format_exception(error))[-(32 << 10) :]
    text = f"its {what} could not be pickled: {summary}\n{trace}"
    return Unsendable(text.encode(errors="backslashreplace").decode())


class Pool(Executor):
    """Runs functions and commands in processes of its own, and leaves none of them behind.

    It takes the arguments of `ProcessPoolExecutor`. `max_workers` is the number of CPUs to offer,
    by default those that affinity and cgroup allow; with 0, jobs run on pilots only.
    `mp_context` is accepted and unused.

    state: a directory for a journal, with which jobs that have a `key` are not run twice.
    memory, gpus, resources: what to offer, in place of what is detected.
    prolog, housekeeping: commands to run before and after each attempt, within `hook_timeout`.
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
        state: str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
        gpus: int | Sequence[int | str] | None = None,
        resources: Mapping[str, float] | None = None,
        prolog: setups.Hook | None = None,
        housekeeping: setups.Hook | None = None,
        hook_timeout: float | str | None = None,
    ) -> None:
        if max_workers is None:
            max_workers = capacity.cpus()
        # Dask and others read the size of an executor from this name.
        self._max_workers = units.count(
            "max_workers", max_workers, least=0, most=options.MOST_WORKERS
        )
        setup = setups.check(
            self._max_workers, memory=memory, gpus=gpus, resources=resources, prolog=prolog,
            housekeeping=housekeeping, hook_timeout=hook_timeout,
        )  # fmt: skip
        start = partial(private_backend, Settings(setup if self._max_workers else None), state)
        self._open(start, initializer, initargs, max_tasks_per_child)

    def _open(
        self,
        start: Callable[[], Backend],
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        max_tasks_per_child: int | None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if max_tasks_per_child is not None:
            if not isinstance(max_tasks_per_child, int):
                raise TypeError("max_tasks_per_child must be an integer")
            units.count("max_tasks_per_child", max_tasks_per_child, least=1, most=2**53)
        self._options = Options()
        self._link = Link(backend := start())
        self._pickler = Pickler(backend)
        self._possible: set[object] = set()  # needs that were asked about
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
        stored = self._initializer.value if self._initializer else None
        self._surroundings = Surroundings(stored, max_tasks_per_child, backend.owner)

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
        reentrant: a job that is lost with its node or its keeper may run again, up to 5 times.
        key: a job with this key that is live or done is returned, and not run again.
        memory, gpus, resources: what else each job holds. One that passes `memory` is killed.
        priority: higher ones start first; 0 by default.
        after: jobs that must be done first.
        node: the one node to run on.
        nodes: on how many nodes to start it, all at once.
        """
        view = copy.copy(self)
        backend = self._link.backend
        view._options = options.combine(self._options, given, backend.blobs)
        if view._options.key is not None and not backend.durable:
            raise ValueError("key needs a state directory; give the pool one with state=")
        if not options.NEEDS.isdisjoint(given):
            view._check_needs(
                ", ".join(f"{k}={v!r}" for k, v in given.items() if k in options.NEEDS)
            )
        return view

    def _check_needs(self, given: str) -> None:
        """A private pool will not grow. A service may."""
        wanted = self._options
        needs = tuple(getattr(wanted, name) for name in options.NEEDS)
        if needs in self._possible or (self._link.backend.private and not self._max_workers):
            return
        if why := self._link.ask(r.Explain(wanted, None)):
            if self._link.backend.private:
                raise ValueError(f"with {given}, a job {why}")
            warnings.warn(f"with {given}, a job will wait: it {why}", RuntimeWarning, stacklevel=3)
        if len(self._possible) < _MOST_NEEDS:
            self._possible.add(needs)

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
        given: Options | None = None,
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
        name = self._options.name or name
        job: Job[Any] = Job(self._link, name, outcomes.read_call, holds)
        message = r.Submit(task, given or self._options, name)
        self._link.submit(job, self._surroundings.now(), message)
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
        if self._options.key is not None:
            submit = mapping.keyed(submit, self._options, chunksize)  # type: ignore[assignment]
        return mapping.results(submit, items, timeout, buffersize, chunksize > 1)

    def command(
        self, argv_or_text: Sequence[Word] | Word, *, input: bytes | str | None = None
    ) -> Job[subprocess.CompletedProcess[bytes]]:
        """Runs a list as a program and its arguments, or text through /bin/sh.

        `input` is its stdin, which is otherwise /dev/null. A status other than 0 raises
        `CommandFailed`.
        """
        self._link.check()
        argv = options.argv_of("the command", argv_or_text)
        is_text = isinstance(argv_or_text, str | bytes)
        name = os.fsdecode(argv[2]) if is_text else shlex.join(map(os.fsdecode, argv))
        parcel = None
        if input is not None:
            data = memoryview(input.encode() if isinstance(input, str) else input)
            parcel = parcels.of_bytes(data, self._link.backend)
        name = self._options.name or options.short_name(name)
        job: Job[Any] = Job(self._link, name, partial(outcomes.read_command, argv_or_text), parcel)
        message = r.Submit(Command(argv, parcel.value if parcel else None), self._options, name)
        self._link.submit(job, self._surroundings.now(), message)
        return job

    def job(self, id: int) -> Job[Any]:
        """The job with this id, also one of an earlier client. Raises KeyError if there is none."""
        number = units.count("the job's id", id, most=2**53)
        if own := self._link.handle_of(number):
            return own
        try:
            return self._handles([self._link.ask(r.ShowJob(number))])[0]
        except ValueError as error:
            # This raises again if the fault is the journal's, and the job may well exist.
            self._link.ask(r.ListJobs(r.Selection([(number, number)], lenient=True)))
            raise errors.NoSuchJob(str(error)) from None

    def jobs(self) -> list[Job[Any]]:
        """All that the state directory holds, by id. Without one, those that have not ended."""
        found: list[Job[Any]] = []
        while page := self._link.ask(r.ListJobs(r.Selection(), found[-1].id if found else 0, True)):
            found += self._handles(page)
            if not self._link.backend.durable and not (found and found[-1].id == page[-1]["id"]):
                break
        return found

    def _handles(self, views: list[dict[str, Any]]) -> list[Job[Any]]:
        link = self._link
        jobs = [link.handle_of(view["id"]) for view in views]
        if link.backend.durable:
            pairs = zip(jobs, views, strict=True)
            jobs = [job or _stored(link, view, self._pickler) for job, view in pairs]
            link.watch([job for job in jobs if job and job._looked_up])
        return list(filter(None, jobs))

    def nodes(self) -> list[dict[str, Any]]:
        """As `sexton nodes --json` prints them."""
        return list(self._link.ask(r.ListNodes()))

    def drain(self, node: str, reason: str = "drained by its user") -> None:
        """Lets the node's jobs finish, and starts no more there."""
        self._link.ask(r.Drain(units.label("node", node), options.short_name(str(reason))))

    def undrain(self, node: str) -> None:
        self._link.ask(r.Drain(units.label("node", node), None))

    def audit(self, fix: bool = False) -> list[dict[str, Any]]:
        """Compares journal, ledger and nodes. Returns what it found, so nothing if all is well."""
        return list(self._link.ask(r.Audit(bool(fix))))

    def add_pilot(self, engine: str, **given: Unpack[pilot_options.Given]) -> Pilot:
        """Requests machines from "slurm", "ray", "ssh" or "local", and returns at once.

        nodes, time: how many, and for how long.
        cpus, memory, gpus, resources: of each node.
        hosts: for ssh, one for each node. address: for ray.
        args: for sbatch or ssh. setup: shell lines to run first, such as "module load x".
        python: the nodes' interpreter, if it is not where this one is.
        prolog, housekeeping, hook_timeout: as for a pool.
        auto: request such pilots while jobs wait, up to `max`, and give them back after `idle`.
        """
        self._link.check()
        number = self._link.ask(r.AddPilot(pilot_options.request(engine, given)))["id"]
        roster = self._link.roster
        with roster.changed:
            roster.changed.wait_for(lambda: number in roster.views or roster.closed)
        roster.own.append(number)
        return Pilot(self._link, number)

    def pilots(self) -> list[Pilot]:
        """By id, also those of other clients and those that automatic requests made."""
        with suppress(RuntimeError):  # the pool has ended, and the last word stands
            self._link.ask(r.Status())
        return [Pilot(self._link, number) for number in sorted(self._link.roster.views)]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As in the standard library. `cancel_futures` touches only jobs that have not begun."""
        self._link.shutdown()
        if cancel_futures:
            self._link.stop("withdraw", None)
        if wait:
            self._link.join()

    def close(self, timeout: float | str | None = None) -> None:
        """Cancels its jobs and pilots, kills them at the timeout, and returns once all is gone."""
        link = self._link
        timeout_s = None if timeout is None else units.seconds("timeout", timeout)
        began = time.monotonic()
        try:
            if link.roster.own and not link.backend.private:
                link.stop("cancel", None)
                end_all([Pilot(link, number) for number in link.roster.own], timeout_s)
        finally:
            link.close(timeout_s and max(0, timeout_s - (time.monotonic() - began)))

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


def _stored(link: Link, view: dict[str, Any], pickler: Pickler) -> Job[Any]:
    """Until it ends it holds the pickler, so a pool that nobody else holds stays connected."""
    argv = view["command"]
    reader = partial(outcomes.read_command, argv) if argv else outcomes.read_call
    job = StoredJob(link, view["name"], reader, pickler)
    job._id = view["id"]
    return job


def connect(
    state: str | os.PathLike[str] | None = None,
    *,
    initializer: Callable[..., object] | None = None,
    initargs: Iterable[Any] = (),
    max_tasks_per_child: int | None = None,
) -> Pool:
    """A pool on the service that `sexton up` started. Its jobs outlive this process.

    `state` is by default SEXTON_STATE, or else the user's default directory. Raises ConnectionError
    if no service runs there.
    """
    from sexton.client.kept import Service
    from sexton.wire.directory import NoService, StateDirectory

    pool = Pool.__new__(Pool)
    try:
        pool._open(
            lambda: Service(StateDirectory(state)), initializer, initargs, max_tasks_per_child
        )
    except NoService as error:
        raise ConnectionError(str(error)) from None
    offered = (node["total"]["cpus"] for node in pool.nodes() if node["state"] == "up")
    pool._max_workers = max(1, int(sum(offered)))
    return pool
