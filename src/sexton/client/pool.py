"""The Pool: a `concurrent.futures.Executor` for functions and commands."""

import copy
import os
import shlex
import subprocess
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any, ParamSpec, Self, TypeVar, Unpack

from sexton.client import lookups, node_options, options, pilot_options, results
from sexton.client import map as mapping
from sexton.client.connection import Connection
from sexton.client.dask import DaskWindow, is_dask_batch, offered_cpus, without_key
from sexton.client.job import Job, Reader
from sexton.client.map_labels import Labels
from sexton.client.options import Given
from sexton.client.pilot import Pilot, end_all
from sexton.client.serialize.pool_context import Workers
from sexton.client.serialize.serializer import Function, Serializer
from sexton.client.transports.private import private_backend
from sexton.contain import capacity, spawn
from sexton.model import units
from sexton.model.jobs import UNIT, Options
from sexton.model.nodes import ControllerSettings
from sexton.model.tasks import Command, Task, Unsendable
from sexton.protocol import client as cp
from sexton.store import value_refs
from sexton.worker import chunk
from sexton.worker.cancelled import Cancelled

P = ParamSpec("P")
T = TypeVar("T")
_MAX_NEEDS = 1000
Word = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def _name_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__name__", None)
    return options.short_name(name if isinstance(name, str) else type(function).__name__)


class Pool(Executor):
    """Runs functions and commands in processes of its own, and leaves none of them behind.

    It takes the arguments of `ProcessPoolExecutor`, and ignores `mp_context`. `max_workers` is the
    number of CPUs to offer, by default all that are allowed. With 0, jobs run on pilots only.

    finalizer: a function that runs in each worker as it ends, unless it is killed.
    preload: modules to import once, before workers are forked.
    import_main: workers import the script, as `spawn` does, and its functions travel by name.
    state: a directory for a journal, with which jobs that have a `key` are not run twice.
    memory, gpus, resources: what to offer, in place of what is detected.
    prolog, housekeeping: commands to run before and after each attempt, within `hook_timeout`.
    inline: calls run in this process, for a debugger. `SEXTON_INLINE=1` makes it the default.
    """

    __module__ = "sexton"
    _starts_workers_ahead = True

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
        finalizer: Callable[[], object] | None = None,
        preload: Iterable[str] | None = None,
        import_main: bool = False,
        state: str | os.PathLike[str] | None = None,
        memory: int | str | None = None,
        gpus: int | Sequence[int | str] | None = None,
        resources: Mapping[str, float] | None = None,
        prolog: node_options.Hook | None = None,
        housekeeping: node_options.Hook | None = None,
        hook_timeout: float | str | None = None,
        inline: bool | None = None,
    ) -> None:
        if max_workers is None:
            max_workers = capacity.cpus()
        self._cpus = units.count("max_workers", max_workers, least=0, most=options.MAX_WORKERS)
        setup = node_options.check(
            self._cpus, memory=memory, gpus=gpus, resources=resources, prolog=prolog,
            housekeeping=housekeeping, hook_timeout=hook_timeout,
        )  # fmt: skip
        workers = Workers(
            initializer, initargs, finalizer, max_tasks_per_child, preload, import_main
        ).checked()
        if node_options.is_inline(inline):
            from sexton.client.inline import make_inline

            make_inline(self, workers, state=state, prolog=prolog, housekeeping=housekeeping)
            return
        self._open(
            Connection(private_backend(ControllerSettings(setup if self._cpus else None), state)),
            workers,
        )
        if self._cpus and self._starts_workers_ahead:
            self._link.send(cp.Prepare(self._packer.context.now()))

    def _open(self, link: Connection, workers: Workers) -> None:
        self._link = link
        self._workers = workers
        self._dask = DaskWindow(link)
        self._options = Options()
        self._files: tuple[bytes, ...] = ()
        self._possible: set[object] = set()  # needs that were asked about
        try:
            self._packer = Serializer(link.backend, workers, is_nested=not link.sends_code)
        except BaseException:
            link.close(0)
            raise
        # Views share the Packer, so the pool lives for as long as any of them does.
        weakref.finalize(self._packer, link.shutdown).atexit = False

    @classmethod
    def _on(cls, link: Connection, workers: Workers) -> Self:
        pool = cls.__new__(cls)
        pool._open(link, workers)
        pool._cpus = max(1, pool._offered())
        return pool

    def _offered(self) -> int:
        return int(offered_cpus(self._link))

    @property
    def _max_workers(self) -> int:
        """Dask and others read the size of an executor from this name."""
        return self._dask.size(self._cpus, self._options)

    def __repr__(self) -> str:
        return f"<sexton.Pool of {self._cpus} CPUs>"

    def _repr_html_(self) -> str:
        from sexton.client import notebook

        return notebook.of_pool(self._link)

    def options(self, **given: Unpack[Given]) -> Self:
        """Returns a view of the same pool, whose jobs get these options. Views can be chained.

        name: what to call the job in messages.
        cpus: how many of the pool's CPUs each job holds; 1 by default.
        timeout: a job that runs longer is stopped as by `cancel`, and raises `JobTimeout`.
        grace: the time from SIGTERM to SIGKILL; 5 s by default.
        retries: how many times a job may run again after it fails.
        env: variables to add to the client's.
        cwd: the directory to run in.
        reentrant: a job that is lost with its node or its keeper may run again, up to 5 times.
        key: a job with this key that is live or done is returned, and not run again.
        memory, gpus, resources: what else each job holds. A job over its `memory` is killed.
        priority: jobs with a higher number start first; 0 by default.
        after: jobs that must be done first.
        node: the one node to run on.
        nodes: the number of nodes on which the job starts at once.
        files: paths to copy into a scratch directory, in which the job then runs.
        fetch: patterns of files to bring back from that directory.
        """
        view = copy.copy(self)
        backend = self._link.backend
        view._options = options.combine(self._options, given, backend.blobs)
        if "files" in given:
            view._files = options.paths("files", given["files"])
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
        if needs in self._possible or (self._link.backend.private and not self._cpus):
            return
        if why := self._link.ask(cp.Explain(wanted, None)):
            if self._link.backend.private or self._link.ask(cp.Status())["controller"]["private"]:
                raise ValueError(f"with {given}, a job {why}")
            warnings.warn(f"with {given}, a job will wait: it {why}", RuntimeWarning, stacklevel=3)
        if len(self._possible) < _MAX_NEEDS:
            self._possible.add(needs)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Queues the call `fn(*args, **kwargs)` and returns its `Job`. It is pickled at once."""
        if is_dask_batch(fn):
            given = without_key(self._options, "Dask")
            return self._dask.watch(self._call("dask", self._function(fn), args, kwargs, given))
        return self._call(_name_of(fn), self._function(fn), args, kwargs)

    def _function(self, fn: Callable[..., Any]) -> Function:
        context = self._packer.context
        context.refresh()
        if context.has_sent_code or not (self._link.backend.private and self._cpus):
            spawn.check_interpreter()  # a service starts workers with it
            context.send_own_code(stacklevel=4)
        return self._packer.function(fn)

    def _call(
        self,
        name: str,
        function: Function,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        given: Options | None = None,
        on_pickled: Callable[[Task], None] | None = None,
    ) -> Job[Any]:
        task, holds = self._packer.call(function, args, kwargs)
        if on_pickled:
            on_pickled(task)
        name = self._options.name or name
        return self._submit(task, given or self._options, name, results.read_call, holds)

    def _submit(
        self, task: Task, given: Options, name: str, reader: Reader, holds: object
    ) -> Job[Any]:
        if self._files:
            given, files = self._packer.with_files(given, self._files)
            holds = holds, files
        job: Job[Any] = Job(self._link, name, reader, holds)
        self._link.submit(job, self._packer.context.now(), cp.Submit(task, given, name))
        return job

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Yields each item's result, in order. At most `buffersize` jobs are submitted ahead."""
        mapping.check(chunksize, buffersize)
        self._link.check()
        items: Iterator[tuple[Any, ...]] = zip(*iterables, strict=False)
        name = _name_of(fn)
        if chunksize > 1:
            fn, items = partial(chunk.run, fn), mapping.chunks(items, chunksize)  # type: ignore[assignment]
        labels = Labels(name, chunksize, self._can_pickle)
        submit = partial(self._call, name, self._function(fn), kwargs={}, on_pickled=labels.weigh)
        if self._options.key is not None:
            submit = mapping.keyed(submit, self._options, chunksize)  # type: ignore[assignment]
        return mapping.results(submit, items, timeout, buffersize, labels)

    def _can_pickle(self, args: tuple[Any, ...]) -> bool:
        return not isinstance(self._packer.call(self._function(int), args, {})[0], Unsendable)

    def command(
        self, argv_or_text: Sequence[Word] | Word, *, input: bytes | str | None = None
    ) -> Job[subprocess.CompletedProcess[bytes]]:
        """Queues a command. A list is a program and its arguments, and text runs in `/bin/sh`.

        `input` is its stdin. The job's result is a `subprocess.CompletedProcess` whose output is
        bytes. If the exit status is not 0, `result()` raises `CommandFailed`.
        """
        self._link.check()
        argv = options.argv_of("the command", argv_or_text)
        is_text = isinstance(argv_or_text, str | bytes)
        name = os.fsdecode(argv[2]) if is_text else shlex.join(map(os.fsdecode, argv))
        parcel = None
        if input is not None:
            data = memoryview(input.encode() if isinstance(input, str) else input)
            parcel = value_refs.of_bytes(data, self._link.backend)
        name = self._options.name or options.short_name(name)
        task = Command(argv, parcel.value if parcel else None)
        reader = partial(results.read_command, argv_or_text)
        return self._submit(task, self._options, name, reader, parcel)

    def share(self, value: T) -> T:
        """Returns a stand-in to pass to jobs. They get `value`, sent once to each node."""
        self._link.check()
        return self._packer.share(value)  # type: ignore[return-value]

    def resize(self, max_workers: int) -> None:
        """Changes how many CPUs this machine offers. No running job is harmed."""
        count = units.count("max_workers", max_workers, least=1, most=options.MAX_WORKERS)
        self._link.ask(cp.Resize(None, count * UNIT))
        self._cpus = count if self._link.backend.private else max(1, self._offered())
        self._dask.resize(self._cpus)
        self._possible.clear()

    def restart_workers(self) -> None:
        """Replaces each worker once its call has ended. The new ones import the files anew."""
        self._link.check()
        self._packer.context.restart()
        self._link.send(cp.RestartWorkers())

    def workers(self) -> list[dict[str, Any]]:
        """Returns the workers of every node, as `sexton workers --json` prints them."""
        return list(self._link.ask(cp.ListWorkers()))

    def events(self) -> Iterator[dict[str, Any]]:
        """Yields each event from now until the pool ends, as `sexton events --json` prints it."""
        return self._link.events()

    def job(self, id: int) -> Job[Any]:
        """Returns the job with this id, which may be another client's, or raises `KeyError`."""
        return lookups.one(self._link, self._packer, units.count("the job's id", id, most=2**53))

    def jobs(self) -> list[Job[Any]]:
        """Returns every job in the state directory, by id. Without one, returns the live jobs."""
        return lookups.every(self._link, self._packer)

    def nodes(self) -> list[dict[str, Any]]:
        """Returns the nodes, as `sexton nodes --json` prints them."""
        return list(self._link.ask(cp.ListNodes()))

    def drain(self, node: str, reason: str = "drained by its user") -> None:
        """Lets the node's jobs finish, and starts no more there."""
        self._link.ask(cp.Drain(units.label("node", node), options.short_name(str(reason))))

    def undrain(self, node: str) -> None:
        """Lets a drained node take jobs again."""
        self._link.ask(cp.Drain(units.label("node", node), None))

    def audit(self, fix: bool = False) -> list[dict[str, Any]]:
        """Returns the findings of `sexton audit`. The list is empty if all is well."""
        return list(self._link.ask(cp.Audit(bool(fix))))

    def add_pilot(self, engine: str, **given: Unpack[pilot_options.Given]) -> Pilot:
        """Requests machines from "slurm", "ray", "ssh" or "local". Returns a `Pilot` at once.

        nodes, time: how many nodes to ask for, and for how long.
        cpus, memory, gpus, resources: what each node offers.
        hosts, address: the machines for SSH or Slurm, and the address of a Ray cluster.
        args, setup: arguments for `sbatch` or `ssh`, and shell lines to run before each agent.
        python: the nodes' interpreter, if its path differs from this one's.
        prolog, housekeeping, hook_timeout: as for `Pool`.
        auto: request up to `max` such pilots while jobs wait, and end each after an `idle` time.
        """
        self._link.check()
        request = pilot_options.request(engine, given)
        self._packer.context.send_own_code(stacklevel=3)
        number = self._link.ask(cp.AddPilot(request))["id"]
        roster = self._link.roster
        with roster.changed:
            roster.changed.wait_for(lambda: number in roster.views or roster.closed)
        roster.own.append(number)
        return Pilot(self._link, number)

    def pilots(self) -> list[Pilot]:
        """Returns all pilots by id, including automatic ones and those of other clients."""
        with suppress(RuntimeError):  # the pool has ended, and the last word stands
            self._link.ask(cp.Status())
        return [Pilot(self._link, number) for number in sorted(self._link.roster.views)]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses new jobs and lets the rest finish. `cancel_futures` cancels those that wait."""
        self._link.shutdown()
        if cancel_futures:
            self._link.stop("withdraw", None)
        if wait:
            self._link.join()

    def terminate_workers(self) -> None:
        """Shuts the pool down, cancels this client's jobs and returns at once, as in Python 3.14.

        Jobs that had begun raise `BrokenProcessPool`, and the others are cancelled.
        """
        self._link.end_workers(force=False)

    def kill_workers(self) -> None:
        """Does the same as `terminate_workers`, but kills the jobs with SIGKILL."""
        self._link.end_workers(force=True)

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


def connect(
    state: str | os.PathLike[str] | None = None,
    *,
    initializer: Callable[..., object] | None = None,
    initargs: Iterable[Any] = (),
    max_tasks_per_child: int | None = None,
    finalizer: Callable[[], object] | None = None,
    preload: Iterable[str] | None = None,
    import_main: bool = False,
    inline: bool | None = None,
) -> Pool:
    """Returns a `Pool` on the service that `sexton up` started. Its jobs outlive this process.

    `state` is the service's directory: by default `SEXTON_STATE`, or else the user's own. Raises
    `ConnectionError` if no service runs there. The other arguments are as for `Pool`.
    """
    from sexton.client.transports.service import ServiceTransport
    from sexton.store.state_dir import NoService, StateDirectory

    workers = Workers(
        initializer, initargs, finalizer, max_tasks_per_child, preload, import_main
    ).checked()
    if node_options.is_inline(inline):
        from sexton.client.inline import make_inline

        return make_inline(Pool.__new__(Pool), workers)
    try:
        return Pool._on(Connection(ServiceTransport(StateDirectory(state))), workers)
    except NoService as error:
        raise ConnectionError(str(error)) from None
