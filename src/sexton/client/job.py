"""A Job: a Future that can stop what it stands for, and is only ready once that is gone.

`Future` has two cancelled states, and wakes `concurrent.futures.wait` only on the second. A job
enters the first when `cancel` or `kill` returns True, and the second when its processes are dead.
"""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from concurrent.futures._base import CANCELLED, CANCELLED_AND_NOTIFIED, FINISHED, PENDING, RUNNING
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, TypeVar

from sexton.client.condition import Condition
from sexton.model import units
from sexton.model.jobs import Final, Outcome, Reason, State
from sexton.protocol.agent import StopMode
from sexton.protocol.client import Selection, SignalJobs

if TYPE_CHECKING:
    from sexton.client.connection import Connection

T = TypeVar("T")

# Turns a job's end into its result, or raises its exception.
Reader = Callable[["Job[Any]", Final, str], Any]
_OVER = (CANCELLED_AND_NOTIFIED, FINISHED)


class _OnLoop:
    """A callback of `asyncio.wait`, which may run only in the thread of its event loop."""

    def __init__(self, callback: Callable[[Any], object]) -> None:
        import asyncio

        self.callback = callback
        self._loop = asyncio.get_running_loop()

    def __call__(self, job: "Job[Any]") -> None:
        with suppress(RuntimeError):  # the loop is closed, so nobody waits
            self._loop.call_soon_threadsafe(self.callback, job)


class Job(Future[T]):
    """A submitted call or command. It is a `Future` that can be awaited, and stopped as it runs."""

    __module__ = "sexton"

    _done_callbacks: list[Callable[[Self], object]]

    # Set on the instance only when they differ, which keeps a million jobs small.
    _state = PENDING
    _result: Any = None
    _exception: BaseException | None = None
    _id: int | None = None
    _job_state: State = "queued"
    _reason: Reason | None = None
    _asked: StopMode | None = None
    _pids: tuple[int, ...] = ()
    _leftovers = 0
    _progress: bytes | None = None
    _found = False  # under its key, so an earlier submit made it
    _looked_up = False  # by its id, so its pool does not wait for it

    def __init__(self, link: "Connection", name: str, reader: Reader | None, holds: object) -> None:
        self._condition = Condition()  # type: ignore[assignment]
        self._waiters = []
        self._done_callbacks = []
        self._link: Connection | None = link
        self._origin = link.backend.blobs
        self._name = name
        self._reader = reader
        self._holds = holds  # the files of its arguments, which go when the last job lets go

    def __repr__(self) -> str:
        reason = f" ({self._reason})" if self._reason else ""
        pids = f", pids {', '.join(map(str, self._pids))}" if self._pids else ""
        return f"<sexton.Job {self._id or '(new)'} {self._name}: {self._job_state}{reason}{pids}>"

    def _repr_html_(self) -> str:
        from sexton.client import notebook

        return notebook.of_job(self)

    @property
    def id(self) -> int:
        """The job's number. Right after `submit`, reading it waits until the job is accepted."""
        with self._condition:
            self._condition.wait_for(lambda: self._id is not None or self._state in _OVER)
            if self._id is None:
                raise self._exception or CancelledError()
            return self._id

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
        link = self._link
        if link is None:
            return False
        try:
            return bool(link.ask(SignalJobs(Selection([(self.id, self.id)]), number)))
        except (ValueError, RuntimeError):
            if self._link is None:
                return False
            raise

    def _stop_modes(self) -> list[StopMode]:
        """What has been asked of it, in order."""
        first: list[StopMode] = (
            ["cancel"] if (self._asked, self._reason) == ("kill", "cancel") else []
        )
        return [*first, self._asked] if self._asked else []

    def _stop(self, stop_mode: StopMode) -> bool:
        with self._condition:
            link = self._link
            if link is None or (stop_mode == "withdraw" and self._state != PENDING):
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
                link.stop(stop_mode, [self._id])
            return True

    def wait(self, timeout: float | None = None) -> State:
        """Returns the final state once all the job's processes are gone, or raises TimeoutError."""
        link = self._link
        if not (link.wait(self._wait, timeout) if link else self._wait(timeout)):
            why = link.why_queued(self, timeout) if link else ""
            raise TimeoutError(f"{self._title()} is still {self._job_state}{why}")
        return self._job_state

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
            self.wait(timeout)
            if self._state != FINISHED:
                raise CancelledError
        return self._exception

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        if getattr(fn, "__module__", None) == "asyncio.tasks":
            fn = _OnLoop(fn)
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

    def _accept(self, job_id: int, link: "Connection") -> None:
        with self._condition:
            self._id = job_id
            if self._asked:
                for stop_mode in self._stop_modes():
                    link.stop(stop_mode, [job_id])
            self._condition.notify_all()

    def _change(self, state: State, pids: tuple[int, ...]) -> None:
        with self._condition:
            self._job_state = state
            self._pids = pids
            if self._state == PENDING and state not in ("waiting", "queued"):
                self._state = RUNNING

    def _conclude(self, final: Final, directory: str) -> None:
        result, error = None, None
        state, reason = final.state, final.reason
        if self._reader and state != "cancelled" and self._state != CANCELLED:
            try:
                result = self._reader(self, final, directory)
            except BaseException as raised:
                error = raised.with_traceback(None)
                state, reason = "failed", reason or "exception"
        self._settle(state, reason, final.outcome, result, error)

    def _let_go(self, error: BaseException) -> None:
        """The job may live on, but this handle will hear no more of it."""
        was = self._job_state
        self._settle(was, None, Outcome(), None, error)
        self._job_state = was

    def _settle(
        self,
        state: State,
        reason: Reason | None,
        outcome: Outcome,
        result: Any,
        error: BaseException | None,
    ) -> None:
        with self._condition:
            self._link = self._reader = self._holds = None
            if outcome.leftovers:
                self._leftovers = outcome.leftovers
            if state != "stuck" and self._pids:
                self._pids = ()
            if self._state == CANCELLED and state != "stuck" and reason != "timeout":
                # `cancel` said True, so this holds even if the job was just then ending.
                state, reason = "cancelled", self._reason
            self._job_state = state
            self._reason = None if state == "stuck" else reason
            if self._state == CANCELLED or state == "cancelled":
                self._state = CANCELLED
                self.set_running_or_notify_cancel()
            else:
                self._state = FINISHED
                self._result = result
                self._exception = error
                for waiter in self._waiters:
                    if error is None:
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


class StoredJob(Job[Any]):
    """One that was looked up by its id. Its result is not unpickled until it is asked for."""

    _looked_up = True
    _unread: tuple[Reader, Final, str] | None = None

    def _conclude(self, final: Final, directory: str) -> None:
        if self._reader and final.state == "done":
            self._unread, self._reader = (self._reader, final, directory), None
        super()._conclude(final, directory)

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        """asyncio copies a future's outcome, in Python 3.15 without calling `result`. It would
        also wait for ever if `result` raised what `exception` had not returned.
        """

        def read_first(job: Self) -> None:
            try:
                if job._unread:
                    job.result()
            except Exception as error:
                job._exception = error
            fn(job)

        copies = getattr(fn, "__module__", None) == "asyncio.futures"
        super().add_done_callback(read_first if copies else fn)

    def result(self, timeout: float | None = None) -> Any:
        super().result(timeout)
        with self._condition:
            if self._unread:
                reader, final, directory = self._unread
                self._result, self._unread = reader(self, final, directory), None
            return self._result
