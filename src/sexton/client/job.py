"""A Job: a Future that can stop what it stands for, and is only ready once that is gone.

`Future` has two cancelled states, and wakes `concurrent.futures.wait` only on the second. A job
enters the first when `cancel` or `kill` returns True, and the second when its processes are dead.
"""

import pickle
import struct
import sys
import threading
from _thread import RLock
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future
from concurrent.futures._base import CANCELLED, CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeVar

from sexton.client.errors import JobError, RemoteTraceback
from sexton.model import units
from sexton.model.jobs import FINAL, Final, Outcome, Reason, State
from sexton.model.tasks import JobValues
from sexton.protocol import client as cp
from sexton.protocol.agent import StopMode
from sexton.store.client_store import ClientStore, ResultFiles, ValueRef
from sexton.wire.value_files import Unreachable

if TYPE_CHECKING:
    from sexton.worker.job_arguments import StreamEnd

T = TypeVar("T")

# Turns a job's end into its result, or raises its exception.
ResultReader = Callable[["Job[Any]", Final, ResultFiles], Any]
_OVER = (CANCELLED_AND_NOTIFIED, FINISHED)
# Their `wait` calls `exception`, but only to learn whether there is one.
_WAITING_MODULES = ("concurrent.futures._base", "asyncio.tasks")
_USAGE = struct.Struct("ddq")  # wall time, CPU time and peak memory, in less room than a tuple


class JobControl(Protocol):
    """What a job that has not ended needs of its connection."""

    def stop(self, stop_mode: StopMode, jobs: list[int]) -> None: ...
    def wait(self, wait: Callable[[float | None], bool], timeout_s: float | None) -> bool: ...
    def why_queued(self, job_id: int, timeout_s: float | None) -> str: ...
    def ask(self, query: cp.SignalJobs) -> Any: ...


class _LightCondition(RLock):  # type: ignore[misc]
    """A `threading.Condition` that is a single object until somebody waits. Each job has one."""

    _waiters: Any = ()

    def wait(self, timeout: float | None = None) -> bool:
        self._waiters = self._waiters or deque()
        return threading.Condition.wait(self, timeout)  # type: ignore[arg-type]

    def wait_for(self, predicate: Callable[[], bool], timeout: float | None = None) -> bool:
        return threading.Condition.wait_for(self, predicate, timeout)  # type: ignore[arg-type]

    def notify_all(self) -> None:
        if self._waiters:
            threading.Condition.notify(self, len(self._waiters))  # type: ignore[arg-type]


class _OnLoop:
    """A callback of `asyncio.wait`, which may run only in the thread of its event loop."""

    def __init__(self, callback: Callable[[Any], object]) -> None:
        import asyncio

        self.callback = callback
        self._loop = asyncio.get_running_loop()

    def __call__(self, job: "Job[Any]") -> None:
        with suppress(RuntimeError):  # the loop is closed, so nobody waits
            self._loop.call_soon_threadsafe(self.callback, job)


def _load_and_call(callback: Callable[[Any], object], job: "Job[Any]") -> None:
    job._load()
    callback(job)


class _Unloaded(NamedTuple):
    """A large result, exception or output, which is on the disk until somebody asks for it."""

    reader: ResultReader
    final: Final
    files: ResultFiles
    lock: RLock


class Job(Future[T]):
    """A submitted call or command. It is a `Future` that can be awaited, and stopped as it runs."""

    __module__ = "sexton"

    _done_callbacks: list[Callable[[Self], object]]
    _stands_for_result = True  # in a call's arguments, but not in a variable that they reach

    # Set on the instance only when they differ, which keeps a million jobs small.
    _state = PENDING
    _result: Any = None
    _exception: BaseException | None = None
    _unloaded: _Unloaded | None = None
    _out_of_sight: BaseException | None = None  # why its end will never be known here
    _id: int | None = None
    _job_state: State = "queued"
    _reason: Reason | None = None
    _asked: StopMode | None = None
    _pids: tuple[int, ...] = ()
    _leftovers = _attempts = 0
    _key: str | None = None
    _group: str | None = None
    _node: str | None = None
    _usage: bytes | None = None
    _progress: bytes | None = None
    _problem = ""  # why it was refused, or given up as stuck
    _found = False  # under its key, so an earlier submit made it
    _looked_up = False  # by its id, so its pool does not wait for it
    _argv: Any = None  # of a command, as its user wrote it
    _inputs: "Sequence[Job[Any]]" = ()  # the jobs among its arguments, until it has ended
    # With no journal, only its handle has its result for later jobs. A plain one is pickled anew.
    _stored: bytes | tuple[ValueRef, ...] = ()
    _view: Any = None  # which its initializer breaks, if that is not the pool's
    _on_piece: Callable[[cp.Yield], None] | None = None  # of a stream
    _is_argument = False  # of another job
    _stream_end: "StreamEnd | None" = None

    def __init__(
        self,
        control: JobControl | None,
        origin: str,
        name: str,
        reader: ResultReader | None,
        holds: object,
    ) -> None:
        self._condition = _LightCondition()  # type: ignore[assignment]
        self._waiters = []
        self._done_callbacks = []
        self._control = control  # None once it has ended
        self._origin = origin  # the same for all jobs whose ids are of one series
        self._name = name
        self._reader = reader
        self._holds = holds  # the files of its arguments, which go when the last job lets go

    def __repr__(self) -> str:
        reason = f" ({self._reason})" if self._reason else ""
        pids = f", pids {', '.join(map(str, self._pids))}" if self._pids else ""
        return f"<sexton.Job {self._id or '(new)'} {self._name}: {self._job_state}{reason}{pids}>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        from sexton.client.serialize.pickler import OfAnotherPool, gathering
        from sexton.worker import job_arguments

        if gathering.jobs is None or gathering.origin is None:
            raise TypeError(f"{self._title()} can be pickled only as an argument of a call")
        if gathering.origin.directory != self._origin:
            raise OfAnotherPool(self._title())
        gathering.jobs.append(self)
        self._is_argument = True
        if self._argv is None:
            return job_arguments.load_result, (len(gathering.jobs) - 1,)
        return job_arguments.load_command, (len(gathering.jobs) - 1, self._argv)

    def _values(self) -> JobValues:
        """For a job that has this one, which is `done`, among its arguments."""
        if isinstance(self._stored, bytes):
            return (self._stored,)
        return tuple(each.value for each in self._stored) or (pickle.dumps(self._result),)

    def _repr_html_(self) -> str:
        from sexton.client import notebook

        about = self._id, self._name, self._job_state, self._reason
        return notebook.of_job(*about, self._pids, self._leftovers, self._exception)

    @property
    def id(self) -> int:
        """The job's number. Right after `submit`, reading it waits until the job is accepted."""
        with self._condition:
            self._condition.wait_for(lambda: self._id is not None or self._state in _OVER)
            if self._id is None:
                raise self._exception or CancelledError()
            return self._id

    @property
    def name(self) -> str:
        """What the job is called in messages."""
        return self._name

    @property
    def key(self) -> str | None:
        """The key under which it was submitted, if any."""
        return self._key

    @property
    def group(self) -> str | None:
        """The name of its group, if it has one."""
        return self._group

    @property
    def node(self) -> str | None:
        """Where it runs, or last ran."""
        return self._node

    @property
    def attempts(self) -> int:
        """How many times it has begun to run."""
        return self._attempts

    @property
    def wall_time(self) -> float | None:
        """The seconds that its last attempt took. It is None until the job has run and ended."""
        return _USAGE.unpack(self._usage)[0] if self._usage else None

    @property
    def cpu_time(self) -> float | None:
        """The seconds of CPU time that all the processes of that attempt used."""
        return _USAGE.unpack(self._usage)[1] if self._usage else None

    @property
    def peak_memory(self) -> int | None:
        """The most memory that it used in that attempt, in bytes."""
        return _USAGE.unpack(self._usage)[2] if self._usage else None

    @property
    def state(self) -> State:
        """`waiting`, `queued`, `running`, `stopping`, `stuck`, `done`, `failed` or `cancelled`."""
        return self._job_state

    @property
    def reason(self) -> Reason | None:
        """Why the job is `failed` or `cancelled`."""
        return self._reason

    @property
    def pids(self) -> tuple[int, ...]:
        """The processes that outlived SIGKILL, while the job is `stuck`."""
        return self._pids

    @property
    def leftovers(self) -> int:
        """How many processes the job left running, which were swept."""
        return self._leftovers

    @property
    def progress(self) -> Any:
        """The last value that the job gave to `sexton.report`, or None."""
        if self._progress is None:
            return None
        from sexton.wire import values

        return values.load(self._progress, "", values.KEEP_OWN_CLASSES)

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the task that awaits it cancels the job."""
        import asyncio

        return asyncio.wrap_future(self).__await__()

    def cancel(self) -> bool:
        """Sends SIGTERM to all of the job's processes, then SIGKILL after its grace period.

        It never blocks, and returns False if the job had already ended.
        """
        return self._stop("cancel")

    def kill(self) -> bool:
        """Does the same as `cancel`, but sends SIGKILL at once, even during a cancel."""
        return self._stop("kill")

    def signal(self, signum: int | str) -> bool:
        """Sends a signal to the job's main process. Returns False if the job is not running."""
        number = units.signal_number("the signal", signum)
        control = self._control
        if control is None:
            return False
        try:
            return bool(control.ask(cp.SignalJobs(cp.Selection([(self.id, self.id)]), number)))
        except (ValueError, RuntimeError):
            if self._control is None:
                return False
            raise

    def _stop(self, stop_mode: StopMode) -> bool:
        with self._condition:
            control = self._control
            if control is None or (stop_mode == "withdraw" and self._state != PENDING):
                return self._state == CANCELLED_AND_NOTIFIED
            if stop_mode == "withdraw":
                self._asked = stop_mode
            elif self._state != CANCELLED or (stop_mode == "kill" and self._asked != stop_mode):
                self._reason = self._reason or stop_mode
                self._asked = stop_mode
                self._state = CANCELLED
            else:
                return True
            if self._id is not None:
                control.stop(stop_mode, [self._id])
            return True

    def wait(self, timeout: float | None = None) -> State:
        """Returns the final state once all the job's processes are gone, or raises TimeoutError.

        It loads no large result. It raises `BrokenProcessPool` if the job stays with a service
        that this pool has lost.
        """
        self._wait_for_end(timeout)
        if self._out_of_sight:
            raise type(self._out_of_sight)(*self._out_of_sight.args)
        return self._job_state

    def _wait_for_end(self, timeout: float | None) -> None:
        control = self._control
        if not (control.wait(self._wait, timeout) if control else self._wait(timeout)):
            why = ""
            if control and self._id and self._job_state == "queued":
                why = control.why_queued(self._id, timeout)
            raise TimeoutError(f"{self._title()} is still {self._job_state}{why}")

    def _wait(self, timeout: float | None) -> bool:
        with self._condition:
            return self._state in _OVER or self._condition.wait_for(self._is_over, timeout)

    def _is_over(self) -> bool:
        return self._state in _OVER

    def result(self, timeout: float | None = None) -> T:
        """Waits as `wait` does, and then returns the job's result or raises its error."""
        try:
            error = self.exception(timeout)
            if error is not None:
                raise error
            result: T = self._result
            return result
        finally:
            del self  # the traceback would hold the job, which holds the exception
            error = None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if self._state != FINISHED:
            self._wait_for_end(timeout)
            if self._state != FINISHED:
                raise CancelledError
        if self._unloaded:
            if sys._getframe(1).f_globals.get("__name__") in _WAITING_MODULES:
                return None if self._job_state == "done" else JobError(self._title())
            self._load()
        return self._exception

    def _load(self) -> None:
        """The job's state is final by now, so a result that cannot be read leaves it `done`."""
        if not (unloaded := self._unloaded):
            return
        with unloaded.lock:
            if not self._unloaded:
                return
            try:
                self._result = unloaded.reader(self, unloaded.final, unloaded.files)
            except BaseException as raised:
                is_the_jobs = isinstance(raised.__cause__, RemoteTraceback)
                is_lasting = isinstance(raised, Exception) and not isinstance(raised, Unreachable)
                if not (is_the_jobs or is_lasting):
                    raise  # such as a Ctrl-C, after which it can be asked for again
                self._exception = raised.with_traceback(None)
            self._unloaded = None
            unloaded.files.close()

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        module = getattr(fn, "__module__", None)
        if module == "asyncio.tasks":
            fn = _OnLoop(fn)
        elif module == "asyncio.futures":  # it copies the outcome, and may not ask for it
            fn = partial(_load_and_call, fn)
        with self._condition:
            if self._state not in _OVER:
                self._done_callbacks.append(fn)
                return
        super().add_done_callback(fn)  # type: ignore[arg-type]

    def remove_done_callback(self, fn: Callable[[Self], object]) -> int:
        """Removes a callback, and returns how many it removed. `asyncio.wait` needs this."""
        with self._condition:
            before = self._done_callbacks
            self._done_callbacks = [
                each for each in before if fn != (each.callback if type(each) is _OnLoop else each)
            ]
            return len(before) - len(self._done_callbacks)

    def _title(self) -> str:
        return f"job {self._id} ({self._name})" if self._id else f"a job ({self._name})"

    def _is_new(self) -> bool:
        """Whether this handle's own submit made the job."""
        return not (self._found or self._looked_up)

    def _on_accepted(self, job_id: int, found: bool = False) -> None:
        with self._condition:
            self._id = job_id
            if found:
                self._found = True
            if self._asked and self._control:  # it was asked to stop before it had an id
                if (self._reason, self._asked) == ("cancel", "kill"):
                    self._control.stop("cancel", [job_id])
                self._control.stop(self._asked, [job_id])
            self._condition.notify_all()

    def _on_refused(self, why: str) -> None:
        self._problem = f"was refused: {why}"
        self._set_final("failed", None, JobError(f"{self._title()} {self._problem}"))

    def _on_changed(self, news: cp.Changed) -> None:
        with self._condition:
            if news.attempts:
                self._attempts, self._node = news.attempts, news.node and sys.intern(news.node)
            self._job_state, self._pids = news.state, news.pids
            if self._state == PENDING and news.state not in ("waiting", "queued"):
                self._state = RUNNING

    def _note_usage(self, final: Final) -> None:
        """Before the job is seen to have ended."""
        if final.attempts:
            outcome, node = final.outcome, final.node and sys.intern(final.node)
            self._set_usage(final.attempts, node, outcome.wall_s, outcome.cpu_s, outcome.peak_bytes)

    def _set_usage(
        self, attempts: int, node: str | None, wall_s: float, cpu_s: float, peak_bytes: int
    ) -> None:
        self._attempts, self._node = attempts, node
        self._usage = _USAGE.pack(wall_s, cpu_s, peak_bytes)

    def _on_progress(self, pickled: bytes) -> None:
        self._progress = pickled

    def _on_final(self, final: Final, store: ClientStore) -> None:
        result, error = None, None
        state, reason = final.state, final.reason
        if self._reader and state != "cancelled" and self._state != CANCELLED:
            if type(final.outcome.value) is not bytes and (files := store.hold(final.outcome)):
                self._unloaded = _Unloaded(self._reader, final, files, RLock())
            else:
                try:
                    result = self._reader(self, final, store)
                except BaseException as raised:
                    error = raised.with_traceback(None)
                    state, reason = "failed", reason or "exception"
        self._set_final(state, reason, error, final.outcome, result)

    def _give_up_as_stuck(self) -> None:
        self._problem = f"stuck: SIGKILL did not end pid {', '.join(map(str, self._pids))}"
        self._set_final("stuck", None, JobError(f"{self._title()} is {self._problem}"))

    def _fail_future(self, error: BaseException, state: State, final: Final | None = None) -> None:
        """As a Future it fails, although the job itself is in `state`."""
        reason, outcome = (final.reason, final.outcome) if final else (None, None)
        with self._condition:
            self._set_final("failed", reason, error, outcome)
            self._job_state = state
            if state not in FINAL:
                self._out_of_sight = error

    def _set_final(
        self,
        state: State,
        reason: Reason | None,
        error: BaseException | None = None,
        outcome: Outcome | None = None,
        result: Any = None,
    ) -> None:
        with self._condition:
            self._control = self._reader = self._holds = None
            if self._inputs or self._on_piece:
                self._inputs, self._on_piece = (), None
            if outcome and outcome.leftovers:
                self._leftovers = outcome.leftovers
            if state != "stuck" and self._pids:
                self._pids = ()
            if self._state == CANCELLED and state != "stuck" and reason != "timeout":
                # `cancel` said True, so this holds even if the job was just then ending.
                state, reason = "cancelled", self._reason
            self._job_state = state
            self._reason = None if state == "stuck" else reason
            if self._state == CANCELLED or state == "cancelled":
                self._state, self._unloaded = CANCELLED, None
                self.set_running_or_notify_cancel()
            else:
                self._result = result
                self._exception = error
                self._state = FINISHED  # last, as `exception` reads it without the lock
                for waiter in self._waiters:
                    if state == "done":
                        waiter.add_result(self)
                    else:
                        waiter.add_exception(self)
            self._condition.notify_all()

    def _run_callbacks(self) -> None:
        try:
            self._invoke_callbacks()  # type: ignore[attr-defined]
        except BaseException as error:  # such as CancelledError from asyncio, or SystemExit
            arguments = (type(error), error, error.__traceback__, threading.current_thread())
            threading.excepthook(threading.ExceptHookArgs(arguments))
        self._done_callbacks.clear()
