"""What a pool and all its views share: a connection, and the state of their workers.

`Pool` checks its arguments and holds a view's options. The work is done here, or in `inline`.
"""

import copy
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from msgspec import structs

from sexton.client import errors, options, results
from sexton.client.connection import Connection, Submission
from sexton.client.dask import DaskWindow, offered_cpus
from sexton.client.job import Job, ResultReader
from sexton.client.job_range import JobRange, RangeListener
from sexton.client.job_updates import ViewState
from sexton.client.looked_up import StoredJob, WatchedJob
from sexton.client.pilot import Pilot, end_all
from sexton.client.pilot_options import pilot_spec
from sexton.client.serialize.serializer import Function, Serializer
from sexton.client.stream import Stream, StreamBuffer
from sexton.client.worker_options import WorkerOptions
from sexton.contain import spawn
from sexton.model.jobs import UNIT, Options
from sexton.model.tasks import Call, CallRange, Command, Task, Unsendable, may_form_range
from sexton.protocol import client as cp

if TYPE_CHECKING:
    from sexton.client.actor import Actor, ActorAddress

_MAX_NEEDS = 1000
_OVERVIEW_TIMEOUT_S = 2.0

Argv = list[bytes]
Paths = tuple[bytes, ...]
CallArguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Digested(NamedTuple):
    """A function for `cache=True`."""

    pickled: Function
    digest: str


def _digest(*values: object) -> str:
    from sexton.client.digest import digest  # few programs need it

    return digest(*values)


class ConnectedRunner:
    is_nested = False  # it is a job's `current_pool()`
    _view: ViewState | None = None
    _method: Function | None = None

    def __init__(self, connection: Connection, workers: WorkerOptions, cpus: int | None) -> None:
        """`cpus` are those of a private pool on this machine. With None, it counts the nodes'."""
        self.connection = connection
        self.workers = workers
        self.ask, self.check = connection.ask, connection.check
        self.feeders, self.wait = connection.feeders, connection.wait
        self.store = connection.transport.store
        self.keeps_params = connection.transport.has_journal
        self.origin = self.store.directory
        self.dask = DaskWindow(connection)
        self._transport = connection.transport
        self._possible: set[object] = set()  # needs that were asked about
        self._own_pilots: list[Pilot] = []
        self._parent: Self | None = None
        try:
            self._serializer = Serializer(self._transport, workers, is_nested=self.is_nested)
        except BaseException:
            connection.close(0)
            raise
        weakref.finalize(self, connection.shutdown).atexit = False
        self.cpus = max(1, int(offered_cpus(connection))) if cpus is None else cpus
        self._python_problem = self._why_no_python() if self._transport.place.host else ""

    def _why_no_python(self) -> str:
        """A client on another machine cannot lend its interpreter to any node."""
        why = self.ask(cp.Explain(Options(), "{}.{}".format(*sys.version_info)))
        return why if why and not self.ask(cp.Explain(Options(), None)) else ""

    def with_workers(self, workers: WorkerOptions) -> Self:
        """One on the same connection, with workers of its own."""
        other = copy.copy(self)
        other._parent = self  # whose end would shut the connection down
        other.workers = workers
        other._serializer = Serializer(self._transport, workers, is_nested=False)
        return other

    def with_hooks(self, hooks: Mapping[str, Any]) -> Self:
        """For a view with its own initializer or finalizer. If those fail, only it is broken."""
        if self.is_nested:
            raise ValueError("the jobs of current_pool() get their parent's initializer")
        other = self.with_workers(self.workers.with_hooks(hooks))
        other._view = view = ViewState()

        def check(of_pool: Callable[[], None] = self.connection.check) -> None:
            of_pool()
            if view.broken:
                raise view.broken.error()

        other.check = check
        return other

    def pinned(self) -> Self:
        """One whose jobs get the directory, environment and settings of this moment."""
        other = copy.copy(self)
        other._parent = self
        other._serializer = self._serializer.pinned()
        return other

    def start_workers(self) -> None:
        context = self._serializer.context
        self._first_files = context.holds  # no job keeps them for these workers
        self.connection.send(cp.Prepare(context.now()))

    def check_options(self, wanted: Options, given: Mapping[str, Any]) -> None:
        """Needs that no node meets are an error in a private pool. A service may yet grow."""
        is_private = self._transport.is_private
        if wanted.key is not None and not self._transport.has_journal:
            raise ValueError("key needs a state directory; give the pool one with state=")
        if wanted.cache and not self._transport.has_journal:
            raise ValueError("cache needs a state directory; give the pool one with state=")
        if options.NEEDS.isdisjoint(given) or (is_private and not self.cpus):
            return
        wanted = options.largest(wanted)
        needs = tuple(getattr(wanted, name) for name in options.NEEDS)
        if needs not in self._possible and (why := self.ask(cp.Explain(wanted, None))):
            named = ", ".join(f"{k}={v!r}" for k, v in given.items() if k in options.NEEDS)
            if is_private or self.ask(cp.Status())["controller"]["private"]:
                raise ValueError(f"with {named}, a job {why}")
            warnings.warn(f"with {named}, a job will wait: it {why}", RuntimeWarning, stacklevel=3)
        if len(self._possible) < _MAX_NEEDS:
            self._possible.add(needs)

    def function(self, fn: Callable[..., Any], cache: bool = False) -> Function | _Digested:
        if cache:
            workers = self.workers
            return _Digested(self._function(fn), _digest(fn, workers.initializer, workers.initargs))
        return self._function(fn)

    def _function(self, fn: Callable[..., Any]) -> Function:
        context = self._serializer.context
        context.refresh()
        if self._python_problem:
            why, self._python_problem = self._python_problem, ""
            warnings.warn(f"each call will wait: it {why}", RuntimeWarning, stacklevel=4)
        if context.sent_generation is not None or not (self._transport.is_private and self.cpus):
            spawn.check_interpreter()  # a service starts workers with it
            context.send_own_code(stacklevel=5)
        return self._serializer.function(fn)

    def can_pickle(self, args: tuple[Any, ...]) -> bool:
        return not isinstance(self._serializer.call(self._function(int), args, {})[0], Unsendable)

    def call(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        given: Options,
        files: Paths,
        on_pickled: Callable[[Task], None] | None = None,
        params: bytes = b"",
    ) -> Job[Any]:
        """`function` is what the method of that name returned."""
        submission = self._prepare_call(name, function, args, kwargs, given, files, params)
        if on_pickled:
            on_pickled(submission[2].task)
        self.connection.submit(*submission)
        return submission[0]

    def may_call_range(self, function: Any, given: Options, files: Paths) -> bool:
        is_plain = type(function) is tuple and not (files or self.is_nested or self._view)
        is_plain = is_plain and type(given.after) is tuple
        return is_plain and may_form_range(given, self._serializer.context.now())

    def call_range(
        self,
        name: str,
        function: Any,
        arguments: list[bytes],
        params: list[bytes],
        given: Options,
        listener: RangeListener,
    ) -> JobRange:
        """`arguments` are the pickles of plain ones."""
        pattern, context, submit = self._prepare_call(name, function, (), {}, given, ())
        call = submit.task
        assert type(call) is Call
        submit.task = CallRange(call.function, arguments, call.reusable, call.shared, params)
        calls = JobRange(pattern, self.connection, arguments, listener)
        self.connection.submit_range(calls, context, submit)
        return calls

    def _prepare_call(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        given: Options,
        files: Paths,
        params: bytes = b"",
    ) -> Submission:
        digest = ""
        if type(function) is _Digested:
            function, digest = (
                function.pickled,
                _digest(function.digest, args, sorted(kwargs.items())),
            )
        task, holds, inputs = self._serializer.call(function, args, kwargs)
        name = given.name or name
        submission = self._prepare(
            name, task, given, files, results.read_call, holds, digest, params
        )
        if inputs:
            self._link(submission, inputs)
        return submission

    def _link(self, submission: Submission, inputs: Sequence[Job[Any]]) -> None:
        job, _, submit = submission
        assert type(submit.task) is Call
        if len(inputs) > options.MAX_AFTER:
            raise ValueError(f"the arguments hold more than {options.MAX_AFTER:,} jobs")
        job._inputs, submit.task.jobs = inputs, (0,) * len(inputs)  # the session fills them in

    def actor(
        self, name: str, cls: Any, methods: Any, call: CallArguments, given: Options, files: Paths
    ) -> "Actor":
        """`call` has the constructor's arguments and keywords."""
        from sexton.client.actor import Actor, address_of
        from sexton.worker import actor

        given = structs.replace(given, is_actor=True, keep_warm=False)
        life = self.call(name, self._function(partial(actor.make, cls)), *call, given, files)
        address = address_of(life, methods, given)
        self.connection.add_actor(life, self._ending(address))
        return Actor(address, self, life)

    def call_method(self, address: "ActorAddress", method: str, args: Any, kwargs: Any) -> Job[Any]:
        if not self._method:
            from sexton.worker import actor

            self._method = self._serializer.function(actor.call)
        name = f"{address.name}.{method}"
        return self.call(name, self._method, (method, *args), kwargs, address.options, ())

    def _ending(self, address: "ActorAddress") -> Submission:
        from sexton.client.actor import ending_options
        from sexton.worker import actor

        function, name = self._serializer.function(actor.end), f"{address.name} (end)"
        return self._prepare_call(name, function, (), {}, ending_options(address), ())

    def end_actor(self, address: "ActorAddress") -> None:
        self.connection.end_actor(address.job, self._ending(address))

    def stream(
        self, name: str, fn: Any, call: CallArguments, given: Options, files: Paths
    ) -> Stream[Any]:
        from sexton.worker import streams  # few programs need it

        has_key = given.key is not None or given.cache
        run = partial(streams.run, fn, has_key)
        submission = self._prepare_call(name, self.function(run, given.cache), *call, given, files)
        job = submission[0]
        buffer = StreamBuffer(job, self.connection.send, has_key)
        job._on_piece = buffer.on_piece
        self.connection.add_stream(buffer)
        self.connection.submit(*submission)
        return Stream(job, buffer, self)

    def command(
        self, name: str, argv: Argv, args: Any, stdin: bytes | None, given: Options, files: Paths
    ) -> Job[Any]:
        """`args` is the command as its user wrote it."""
        ref = None if stdin is None else self.store.put_bytes(memoryview(stdin))
        task = Command(argv, ref.value if ref else None)
        reader = partial(results.read_command, args)
        digest = _digest(argv, stdin) if given.cache else ""
        submission = self._prepare(given.name or name, task, given, files, reader, ref, digest)
        submission[0]._argv = args
        self.connection.submit(*submission)
        return submission[0]

    def _prepare(
        self,
        name: str,
        task: Task,
        given: Options,
        files: Paths,
        reader: ResultReader,
        holds: Any,
        digest: str,
        params: bytes = b"",
    ) -> Submission:
        if files:
            given, held_files = self._serializer.with_files(given, files)
            holds = holds, held_files
        if digest:
            key = _digest(digest, given.key, given.env, given.cwd, given.files, given.nodes)
            given = structs.replace(given, key=f"cache/{key}")
        job: Job[Any] = Job(self.connection, self.origin, name, reader, holds)
        if self._view and type(task) is Call:
            self.check()
            job._view = self._view
        if given.group or given.key:
            job._group, job._key = given.group, given.key
        return job, self._serializer.context.now(), cp.Submit(task, given, name, (), params)

    def share(self, value: object) -> Any:
        return self._serializer.share(value)

    def resize(self, cpus: int) -> None:
        self.ask(cp.Resize(None, cpus * UNIT))
        is_private = self._transport.is_private
        self.cpus = cpus if is_private else max(1, int(offered_cpus(self.connection)))
        self.dask.resize(self.cpus)
        self._possible.clear()

    def restart_workers(self) -> None:
        self.check()
        self._serializer.context.restart()
        self.connection.send(cp.RestartWorkers())

    def events(self) -> Iterator[dict[str, Any]]:
        return self.connection.events()

    def overview(self) -> dict[str, Any] | str:
        """Or why there is none. It asks on a thread, as a frozen controller would never answer."""
        found: list[dict[str, Any] | str] = ["its controller does not answer"]
        connection = self.connection

        def ask() -> None:
            try:
                found.append(connection.ask(cp.Overview()))
            except RuntimeError:
                found.append("it is broken" if connection.broken else "it has been shut down")
            except Exception as error:
                found.append(str(error))

        thread = threading.Thread(target=ask, name="sexton_repr", daemon=True)
        thread.start()
        thread.join(_OVERVIEW_TIMEOUT_S)
        return found[-1]

    def job(self, job_id: int) -> Job[Any]:
        if own := self.connection.own_job(job_id):
            return own
        try:
            view = self.ask(cp.ShowJob(job_id))
        except ValueError as error:
            # This raises again if the fault is the journal's, and the job may well exist.
            self.ask(cp.ListJobs(cp.Selection([(job_id, job_id)], lenient=True)))
            raise errors.NoSuchJob(str(error)) from None
        if found := self._handles([view]):
            return found[0]
        if self._transport.is_private:
            why = "only a pool with a state directory shares it"
            raise errors.NoSuchJob(f"job {job_id} was submitted by a job, and {why}")
        # In a job's own pool, files come with the job's end and do not stay, so it reads at once.
        self.connection.watch([job := self._look_up(WatchedJob, view)])
        return job

    def jobs(self, group: str | None) -> list[Job[Any]]:
        """A group that does not exist has none."""
        found: list[Job[Any]] = []
        selection, after = cp.Selection(lenient=True, group=group, by_input=bool(group)), 0
        while (page := self.ask(cp.ListJobs(selection, after, True)))["jobs"]:
            found += self._handles(page["jobs"])
            after = page["next"]
        return found

    def _handles(self, views: list[dict[str, Any]]) -> list[Job[Any]]:
        """Without a journal, only its own jobs get one."""
        jobs = [self.connection.own_job(view["id"]) for view in views]
        if self._transport.has_journal:
            pairs = zip(jobs, views, strict=True)
            jobs = [job or self._look_up(StoredJob, view) for job, view in pairs]
            self.connection.watch([job for job in jobs if isinstance(job, StoredJob)])
        return list(filter(None, jobs))

    def _look_up(self, kind: type[WatchedJob], view: dict[str, Any]) -> Job[Any]:
        """Until it ends it holds this runner, so a pool that nobody else holds stays connected."""
        argv = view["command"]
        reader = partial(results.read_command, argv) if argv else results.read_call
        job = kind(self.connection, self.origin, view["name"], reader, self)
        job._group, job._key, job._argv = view["group"], view["key"], argv
        job._on_accepted(view["id"])
        return job

    def add_pilot(self, engine: str, given: Mapping[str, Any]) -> Pilot:
        self.check()
        spec = pilot_spec(engine, given)
        (context := self._serializer.context).send_own_code(stacklevel=4)
        if self._transport.is_private and self.cpus:  # so its calls have gone without that code
            spec.agent.code = context.code_for_pilot()
            if self._transport.has_journal:  # whose store takes in only what a message names
                self.connection.send(cp.Prepare(context.now()))
        pilot_id = self.ask(cp.AddPilot(spec, self._transport.place.shares_state))["id"]
        self.connection.wait_for_pilots(lambda: pilot_id in self.connection.session.pilots, None)
        self._own_pilots.append(pilot := Pilot(self.connection, pilot_id))
        return pilot

    def pilots(self) -> list[Pilot]:
        with suppress(RuntimeError):  # the pool has ended, so the last views are returned
            self.ask(cp.Status())
        return [Pilot(self.connection, each) for each in sorted(self.connection.session.pilots)]

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        self.connection.shutdown()
        if cancel_futures:
            self.connection.stop("withdraw")
        if wait:
            self.feeders.finish()
            self.connection.join()

    def abandon_streams(self) -> None:
        self.connection.stop_reading_streams(are_abandoned=True)

    def end_workers(self, force: bool) -> None:
        self.connection.end_workers(force)

    def close(self, timeout_s: float | None) -> None:
        began = time.monotonic()
        try:
            if self._own_pilots and not self._transport.is_private:  # or they end with the pool
                self.connection.stop("cancel")
                end_all(self._own_pilots, timeout_s)
        finally:
            self.connection.close(timeout_s and max(0, timeout_s - (time.monotonic() - began)))
