"""A worker: claims calls one by one, and reports on each.

From the agent                                        To the agent
  ENV CWD PATH ARGV INITIALIZER MAX_TASKS MEMORY        ready, or broken TRACEBACK
    LOGS, once
  TICKET JOB NUMBER FUNCTION ARGUMENTS REUSABLE CWD     result TICKET USAGE OK VALUE ERROR LEFTOVERS
                                                          LAST PRINTED

After a result marked LAST it claims nothing more, and waits to be ended with its tree.
"""

import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from sexton.contain import forkserver
from sexton.contain.channel import Channel, Frame, Tickets
from sexton.contain.keeper import Post
from sexton.contain.trees import marks
from sexton.wire import values
from sexton.worker.baseline import Baseline
from sexton.worker.cancelled import Cancelled
from sexton.worker.leftovers import ByMark, BySubreaper
from sexton.worker.logs import Logs
from sexton.worker.meter import Meter
from sexton.worker.namespace import Namespace

_LONGEST_TEXT = 64 << 10
_SMALL_ATOMS = values.ATOMS - {str, bytes, int}


def serve_forks(instance: str, blobs: str, subreaper: bool, open_files: int) -> None:
    forkserver.serve(instance, blobs, subreaper, open_files, lambda *handed: _Worker(*handed).run())


class _Failure(Exception):
    """The call failed in our hands, not in the function's. The cause is chained."""


def _describe(error: BaseException) -> str:
    """The traceback, from the first frame that is the user's."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace))
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]}\n[...]\n{text[-_LONGEST_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (this is the hot path)
            stream.flush()
        except Exception:
            pass


class _Worker:
    def __init__(self, post: Post, channel: int, tickets: int) -> None:
        self._pid = os.getpid()
        self._blobs = post.blobs
        self._channel = Channel(channel)
        self._tickets = Tickets(tickets)
        self._leftovers = BySubreaper() if post.subreaper else ByMark(post)
        self._namespace = Namespace(post.blobs)
        self._cached: tuple[values.Stored, Callable[..., object]] | None = None
        self._in_user_code = False
        self._terminated = False
        self._calls_left: int | None = None
        self._handler = self._on_sigterm

    def run(self) -> NoReturn:
        signal.signal(signal.SIGTERM, self._handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(after_in_child=self._after_fork)
        with suppress(KeyboardInterrupt):
            frames = self._frames()
            setup = next(frames, None)
            more = setup is not None and self._set_up(*setup)
            for frame in frames:
                if more and self._tickets.claim(frame[0]):
                    more = self._serve(*frame)
        _flush()
        os._exit(0)

    def _frames(self) -> Iterator[Frame]:
        while (frames := self._channel.receive()) is not None:
            yield from frames

    def _on_sigterm(self, *_: object) -> None:
        if not self._in_user_code:
            self._die()
        if not self._terminated:  # a second one would cut the clean-up short
            self._terminated = True
            raise Cancelled

    def _die(self) -> NoReturn:
        _flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        signal.raise_signal(signal.SIGTERM)
        os._exit(1)

    def _after_fork(self) -> None:
        if signal.getsignal(signal.SIGTERM) is self._handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _guard(self, function: Callable[..., object], *arguments: Any) -> tuple[bool, Any]:
        """Runs users' code. Returns whether it succeeded, and its result or its exception."""
        try:
            try:
                self._in_user_code = True
                outcome = True, function(*arguments)
            finally:
                self._in_user_code = False
        except BaseException as error:
            outcome = False, error
        if os.getpid() != self._pid:  # it forked, and the child came back here
            self._leave_fork(*outcome)
        if self._terminated and isinstance(outcome[1], Cancelled):
            self._die()
        return outcome

    @staticmethod
    def _leave_fork(ok: bool, value: Any) -> NoReturn:
        _flush()
        code = (value.code or 0) if isinstance(value, SystemExit) else int(not ok)
        os._exit(code if isinstance(code, int) else 1)

    def _set_up(self, *setup: Any) -> bool:
        *surroundings, self._calls_left, memory, logs = setup
        self._logs = Logs(logs, self._blobs) if logs else None
        ok, error = self._guard(self._initialize, *surroundings)
        _flush()
        if self._terminated:
            self._die()
        if ok:
            self._meter = Meter(memory)
            self._channel.send("ready")
        else:
            self._channel.send("broken", _describe(error))
        return ok

    def _initialize(
        self,
        env: dict[bytes, bytes],
        cwd: bytes,
        path: list[bytes],
        argv: list[bytes],
        initializer: values.Stored | None,
    ) -> None:
        env |= marks()
        os.environb.clear()
        os.environb.update(env)
        time.tzset()
        os.chdir(cwd)
        sys.path[:] = map(os.fsdecode, path)
        sys.argv[:] = map(os.fsdecode, argv)
        if initializer is not None:
            self._namespace.initialize(initializer)
            self._leftovers.adopt()
        self._baseline = Baseline()
        self._baseline.take()

    def _serve(self, ticket: int, job: int, number: int, *call: Any) -> bool:
        """Returns False if this was the worker's last call."""
        began = time.monotonic()
        self._baseline.name_job(job, number)
        ok, value = self._guard(self._call, *call)
        _flush()
        restored = self._baseline.restore()
        ok, stored, error = self._store(ticket, ok, value)
        del value  # a destructor may end a process
        leftovers = self._leftovers.count()
        if self._calls_left is not None:
            self._calls_left -= 1
        last = bool(leftovers) or self._calls_left == 0 or self._terminated or not restored
        printed = self._logs.take(ticket) if self._logs else None
        usage = self._meter.read(time.monotonic() - began)
        last = last or self._meter.is_bloated()
        self._channel.send("result", ticket, usage, ok, stored, error, leftovers, last, printed)
        return not last

    def _call(
        self, code: values.Stored, arguments: values.Stored, reusable: bool, cwd: bytes | None
    ) -> object:
        modules = len(sys.modules)
        if self._cached and self._cached[0] == code:
            function = self._cached[1]
        else:
            self._cached = None
            function = self._load(code, "function")
            if reusable:
                self._cached = code, function
        args, kwargs = self._load(arguments, "arguments")
        if len(sys.modules) != modules:
            self._baseline.take()  # what a module sets up as it is imported is meant to stay
        if cwd is not None:
            try:
                os.chdir(cwd)
            except OSError as error:
                raise _Failure(f"cannot enter the directory {os.fsdecode(cwd)!r}") from error
        return function(*args, **kwargs)

    def _load(self, stored: values.Stored, what: str) -> Any:
        try:
            return self._namespace.load(stored)
        except Exception as error:
            raise _Failure(f"its {what} could not be unpickled in the worker") from error

    def _store(self, ticket: int, ok: bool, value: Any) -> tuple[bool, values.Stored | None, str]:
        """A failure comes with its traceback. One of ours has no value, and a sentence first."""
        if ok and (type(value) in _SMALL_ATOMS or (type(value) is int and value.bit_length() < 64)):
            return True, pickle.dumps(value), ""
        if not ok and isinstance(value, _Failure) and value.__cause__:
            return False, None, self._explain(str(value), value.__cause__)
        trace = "" if ok else _describe(value)
        try:
            return ok, values.dump(value, self._blobs, lambda: f"{ticket}.result"), trace
        except BaseException as error:
            what = "its result" if ok else f"its exception, a {type(value).__name__},"
            return False, None, self._explain(f"{what} could not be pickled", error) + trace

    @staticmethod
    def _explain(sentence: str, cause: BaseException) -> str:
        trace = _describe(cause)
        return f"{sentence}: {trace.splitlines()[-1]}\n{trace}"
