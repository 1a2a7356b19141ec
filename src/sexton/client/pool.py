"""The Pool: a `concurrent.futures.Executor` for functions and commands.

It imports only what it takes to start a pool's processes. The rest is imported while they start, or
on first use.
"""

import os
import shlex
import subprocess
import warnings
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypeVar, Unpack, cast

from sexton.client import dependencies, exits, node_options, options  # noqa: F401 (`exits` takes its turn at exit)
from sexton.client.job import Job
from sexton.client.node_options import HookCommand
from sexton.client.options import JobKeywords, function_name
from sexton.client.pilot_options import PilotKeywords
from sexton.client.transports.base import Transport
from sexton.client.transports.private import start_private
from sexton.client.worker_options import WorkerOptions
from sexton.contain import capacity, shortage
from sexton.model import units
from sexton.model.jobs import Options
from sexton.model.nodes import ControllerSettings
from sexton.model.units import job_name, short_name
from sexton.protocol import client as cp
from sexton.worker.cancelled import Cancelled

if TYPE_CHECKING:
    from sexton.client.actor import Actor
    from sexton.client.inline import InlineRunner
    from sexton.client.pilot import Pilot
    from sexton.client.runner import ConnectedRunner
    from sexton.client.stream import Stream

P = ParamSpec("P")
T = TypeVar("T")
Argument = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def _runner_on(transport: Transport, workers: WorkerOptions, cpus: int) -> "ConnectedRunner":
    try:
        with shortage.naming_the_limit("the pool cannot start"):
            from sexton.client.connection import Connection
            from sexton.client.runner import ConnectedRunner
    except BaseException:
        transport.abandon()
        transport.wait_closed()
        transport.close_fds()
        raise
    return ConnectedRunner(Connection(transport), workers, cpus)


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
    shared: named resources that belong to no node, such as licences.
    containment: with "namespace", no job outlives even a kill of all of sexton's processes.
    inline: calls run in this process, for a debugger. `SEXTON_INLINE=1` makes it the default.
    """

    __module__ = "sexton"
    _starts_workers_ahead = True
    _options = Options()  # a view has its own
    _files: tuple[bytes, ...] = ()
    _is_group_named = False  # by its user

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
        prolog: HookCommand | None = None,
        housekeeping: HookCommand | None = None,
        hook_timeout: float | str | None = None,
        containment: str | None = None,
        inline: bool | None = None,
        shared: Mapping[str, float] | None = None,
    ) -> None:
        if max_workers is None:
            max_workers = capacity.cpus()
        cpus = units.count("max_workers", max_workers, least=0, most=options.MAX_WORKERS)
        setup = node_options.node_setup(
            cpus, memory=memory, gpus=gpus, resources=resources, prolog=prolog,
            housekeeping=housekeeping, hook_timeout=hook_timeout, containment=containment,
        )  # fmt: skip
        workers = WorkerOptions(
            initializer, initargs, finalizer, max_tasks_per_child, preload, import_main
        ).checked()
        settings = ControllerSettings(setup if cpus else None)
        settings.shared = node_options.shared_resources(shared, setup)
        self._runner: ConnectedRunner | InlineRunner
        if options.is_inline(inline):
            from sexton.client.inline import start_inline

            unused = {"state": state, "prolog": prolog, "housekeeping": housekeeping}
            self._runner = start_inline(workers, Pool._on, unused)
        else:
            self._runner = _runner_on(start_private(settings, state), workers, cpus)
            if cpus and self._starts_workers_ahead:
                self._runner.start_workers()

    @classmethod
    def _on(cls, runner: "ConnectedRunner | InlineRunner") -> Self:
        pool = cls.__new__(cls)
        pool._runner = runner
        return pool

    def _view(self, given: Options, runner: "ConnectedRunner | None" = None) -> Self:
        view = object.__new__(type(self))
        view.__dict__ = self.__dict__.copy()
        view._options, view._runner = given, runner or self._runner
        return view

    @property
    def _max_workers(self) -> int:
        """Dask and others read the size of an executor from this name."""
        runner = self._runner
        return runner.dask.size(runner.cpus, self._options) if runner.dask else 1

    def __repr__(self) -> str:
        cpus = self._runner.cpus
        return "<sexton.Pool, inline>" if cpus is None else f"<sexton.Pool of {cpus} CPUs>"

    def _repr_html_(self) -> str:
        from sexton.client import notebook

        return notebook.of_pool(self._runner.overview())

    def options(self, **given: Unpack[JobKeywords]) -> Self:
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
        after, after_any: jobs or groups that must be done first, or must have ended in any way.
        node: the one node to run on.
        nodes: the number of nodes on which the job starts at once.
        launch: with "once" it starts on the first of those, and its `mpirun` reaches the others.
        mpi: the function runs in one MPI rank for each CPU, and the result is that of rank 0.
        pin: the job is bound to whole cores that no other pinned job has.
        requeue_on: exit statuses that queue the job again, and use up no retry.
        files: paths to copy into a scratch directory, in which the job then runs.
        fetch: patterns of files to bring back from that directory.
        stdout, stderr: files to which the job's node writes its output.
        group: the name of the group to add the jobs to. Otherwise each `map` has its own.
        after_each: a group whose job at the same position must be done first.
        max_running, max_fails: how many of the group may run at once, and may fail.
        initializer, initargs, finalizer: these take the place of the pool's.
        keep_warm: a worker keeps its GPUs, memory and resources from one call to the next.
        cache: a call with the same code and arguments as an earlier one is not run again.

        `memory` and `timeout` may be lists. A job that passes one value runs again with the next.
        """
        runner, without_ids = self._runner, None
        if "after" in given and hasattr(runner, "connection"):  # an inline pool has none
            without_ids = dependencies.take(given, runner.connection)  # type: ignore[arg-type]
        view = self._view(options.combine(self._options, given, runner.origin))
        if without_ids:
            after = dependencies.After(view._options.after if "after" in given else ())
            if "after" not in given and view._options.after_groups:
                options.set_after(view._options, "after", None, "")
            view._options.after, after.jobs = after, without_ids
        if "group" in given:
            view._is_group_named = given["group"] is not None
        if not view._options.group and options.needs_group(view._options):
            from sexton.client import groups

            view._options.group = groups.new_name("jobs")
        if "files" in given:
            view._files = options.paths("files", given["files"])
        if view._files and view._options.keep_warm:
            raise ValueError("keep_warm is for calls on one node, without files or fetch")
        runner.check_options(view._options, given)
        if hooks := {name: value for name, value in given.items() if name in options.OF_WORKERS}:
            view._runner = runner.with_hooks(hooks)
        return view

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Job[T]:
        """Queues the call `fn(*args, **kwargs)` and returns its `Job`. It is pickled at once.

        A `Job` anywhere in the arguments stands for its result, and the call waits for it.
        """
        runner, given, files = self._runner, self._options, self._files
        if getattr(fn, "__module__", None) == "dask.local" and runner.dask:
            from sexton.client.dask import without_key

            given = without_key(given, "Dask")
            job = runner.call("dask", runner.function(fn), args, kwargs, given, files)
            return runner.dask.watch(job)
        function = runner.function(fn, given.cache)
        return runner.call(function_name(fn), function, args, kwargs, given, files)

    def actor(self, cls: Callable[..., object], /, *args: Any, **kwargs: Any) -> "Actor":
        """Makes `cls(*args, **kwargs)` in a worker of its own, and returns an `Actor` for it.

        The options apply to its life. With a `key`, the live actor of that key is returned.
        """
        from sexton.client.actor import methods_of

        methods = methods_of(cls)
        options.check_lasting(self._options, "an actor")
        what = function_name(cls), cls, methods, (args, kwargs)
        return self._runner.actor(*what, self._options, self._files)

    def stream(
        self, fn: Callable[P, Iterable[T] | AsyncIterable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> "Stream[T]":
        """Runs the generator function `fn` as a job, and returns a `Stream` of what it yields.

        The generator waits while 16 values are unread. With a `key`, a finished one is replayed.
        """
        options.check_lasting(self._options, "a stream")
        what = function_name(fn), fn, (args, kwargs)
        return self._runner.stream(*what, self._options, self._files)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | Literal["auto"] = 1,
        buffersize: int | None = None,
        ordered: bool = True,
        return_exceptions: bool = False,
        progress: bool = False,
    ) -> Iterator[T]:
        """Calls `fn` on each item, and yields the results, even while a slow input is being read.

        timeout: how long after this call a wait for a result raises `TimeoutError`.
        chunksize: how many items make one job. With "auto", it follows the time that they take.
        buffersize: how many jobs may be submitted ahead of the results; with "auto", items.
        ordered: if False, results are yielded as they finish.
        return_exceptions: an item's exception is yielded in its place, and the map goes on.
        progress: shows a progress bar, in a terminal or a notebook.
        """
        from sexton.client.map import group as map_group
        from sexton.client.map import results as mapping
        from sexton.client.map.parts import MapParts
        from sexton.client.map.plan import MapPlan

        runner, name, given = self._runner, function_name(fn), self._options
        plan = MapPlan(timeout, chunksize, buffersize, ordered, return_exceptions, progress)
        plan = plan.checked(runner, given)
        runner.check()
        given = map_group.options_for(runner, given, name, self._is_group_named)
        if given.after_each:
            iterables = map_group.paired(runner, given, plan, iterables)
        function = runner.function(plan.job_function(fn, runner), given.cache)
        return mapping.start(MapParts(runner, name, function, given, self._files, plan), iterables)

    def command(
        self, argv_or_text: Sequence[Argument] | Argument, *, input: bytes | str | None = None
    ) -> Job[subprocess.CompletedProcess[bytes]]:
        """Queues a command. A list is a program and its arguments, and text runs in `/bin/sh`.

        `input` is its stdin. The job's result is a `subprocess.CompletedProcess` whose output is
        bytes. If the exit status is not 0, `result()` raises `CommandFailed`.
        """
        self._runner.check()
        argv = options.argv_of("the command", argv_or_text)
        if warning := options.check_command(self._options, argv):
            warnings.warn(warning, RuntimeWarning, stacklevel=2)
        is_text = isinstance(argv_or_text, str | bytes)
        name = job_name(os.fsdecode(argv[2]) if is_text else shlex.join(map(os.fsdecode, argv)))
        stdin = input.encode() if isinstance(input, str) else input
        return self._runner.command(name, argv, argv_or_text, stdin, self._options, self._files)

    def share(self, value: T) -> T:
        """Returns a stand-in to pass to jobs. They get `value`, sent once to each node."""
        self._runner.check()
        return cast(T, self._runner.share(value))

    def resize(self, max_workers: int) -> None:
        """Changes how many CPUs this machine offers. No running job is harmed."""
        count = units.count("max_workers", max_workers, least=1, most=options.MAX_WORKERS)
        self._runner.resize(count)

    def restart_workers(self) -> None:
        """Replaces each worker once its call has ended. The new ones import the files anew."""
        self._runner.restart_workers()

    def workers(self) -> list[dict[str, Any]]:
        """Returns the workers of every node, as `sexton workers --json` prints them."""
        return list(self._runner.ask(cp.ListWorkers()))

    def events(self) -> Iterator[dict[str, Any]]:
        """Yields each event from now until the pool ends, as `sexton events --json` prints it."""
        return self._runner.events()

    def job(self, id: int) -> Job[Any]:
        """Returns the job with this id, which may be another client's, or raises `KeyError`."""
        return self._runner.job(units.count("the job's id", id, most=2**53))

    def jobs(self, group: str | None = None) -> list[Job[Any]]:
        """Returns every job in the state directory, by id. Without one, returns the live jobs.

        Of a `group`, it returns each input's latest job, in the order of the inputs.
        """
        return self._runner.jobs(None if group is None else units.group_name("group", group))

    def nodes(self) -> list[dict[str, Any]]:
        """Returns the nodes, as `sexton nodes --json` prints them."""
        return list(self._runner.ask(cp.ListNodes()))

    def drain(self, node: str, reason: str = "drained by its user") -> None:
        """Lets the node's jobs finish, and starts no more there."""
        self._runner.ask(cp.Drain(units.label("node", node), short_name(str(reason))))

    def undrain(self, node: str) -> None:
        """Lets a drained node take jobs again."""
        self._runner.ask(cp.Drain(units.label("node", node), None))

    def audit(self, fix: bool = False) -> list[dict[str, Any]]:
        """Returns the findings of `sexton audit`. The list is empty if all is well."""
        return list(self._runner.ask(cp.Audit(bool(fix))))

    def add_pilot(self, engine: str, **given: Unpack[PilotKeywords]) -> "Pilot":
        """Requests machines from an engine, and returns a `Pilot` at once.

        engine: "slurm", "gridengine", "here", "ray", "ssh" or "local".
        nodes, time: how many nodes to ask for, and for how long.
        margin: how long before the end of that time its jobs are told to stop.
        cpus, memory, gpus, resources: what each node offers.
        hosts, address: the machines for SSH or Slurm, and the address of a Ray cluster.
        args, setup: arguments for `sbatch`, `qsub` or `ssh`, and lines to run before each agent.
        pe: the parallel environment of Grid Engine.
        tunnel, install: for SSH, connect back through `ssh` itself, and copy sexton to the hosts.
        python: the nodes' interpreter, if its path differs from this one's.
        prolog, housekeeping, hook_timeout, containment: as for `Pool`.
        auto: request up to `max` such pilots while jobs wait, and end each after an `idle` time.
        """
        return self._runner.add_pilot(engine, given)

    def pilots(self) -> list["Pilot"]:
        """Returns all pilots by id, including automatic ones and those of other clients."""
        return self._runner.pilots()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuses new jobs and lets the rest finish. `cancel_futures` cancels those that wait."""
        self._runner.shutdown(wait, cancel_futures)

    def terminate_workers(self) -> None:
        """Shuts the pool down, cancels this client's jobs and returns at once, as in Python 3.14.

        Jobs that had begun raise `BrokenProcessPool`, and the others are cancelled.
        """
        self._runner.end_workers(force=False)

    def kill_workers(self) -> None:
        """Does the same as `terminate_workers`, but kills the jobs with SIGKILL."""
        self._runner.end_workers(force=True)

    def close(self, timeout: float | str | None = None) -> None:
        """Cancels its jobs and pilots, kills them at the timeout, and returns once all is gone."""
        self._runner.close(None if timeout is None else units.seconds("timeout", timeout))

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        if isinstance(exc_val, KeyboardInterrupt | Cancelled):
            self.close()
            return
        try:
            if exc_val is not None:
                self._runner.abandon_streams()
            self.shutdown()
        except (KeyboardInterrupt, Cancelled):
            self.close()
            raise


def connect(
    state: str | os.PathLike[str] | None = None,
    *,
    access: str | os.PathLike[str] | None = None,
    initializer: Callable[..., object] | None = None,
    initargs: Iterable[Any] = (),
    max_tasks_per_child: int | None = None,
    finalizer: Callable[[], object] | None = None,
    preload: Iterable[str] | None = None,
    import_main: bool = False,
    inline: bool | None = None,
) -> Pool:
    """Returns a `Pool` on the service that `sexton up` started. Its jobs outlive this process.

    `state` is the service's directory: by default `SEXTON_STATE`, or else the user's own. On a
    machine that does not have that directory, give `access` instead, or set `SEXTON_ACCESS`: a copy
    of the service's `client.json`. Raises `ConnectionError` if the service cannot be reached. The
    other arguments are as for `Pool`.
    """
    from sexton.client.connecting import open_connection
    from sexton.client.runner import ConnectedRunner

    workers = WorkerOptions(
        initializer, initargs, finalizer, max_tasks_per_child, preload, import_main
    ).checked()
    if options.is_inline(inline):
        from sexton.client.inline import start_inline

        return Pool._on(start_inline(workers, Pool._on, {}))
    return Pool._on(ConnectedRunner(open_connection(state, access), workers, None))
