"""A worker: claims calls one by one, and reports on each.

From the agent                                  To the agent
  *Setup, once                                    hello PID; then ready, or broken TRACEBACK
  TICKET JOB NUMBER FUNCTION ARGUMENTS            report TICKET VALUE
    REUSABLE CWD IN_SCRATCH                       result TICKET USAGE OK VALUE ERROR LEFTOVERS LAST
                                                    PRINTED

After a result marked LAST it claims nothing more, and waits to be ended with its tree.
"""

import gc
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from sexton.contain import forkserver, scratch
from sexton.contain.channel import Channel, Frame, Setup, Tickets
from sexton.contain.keeper import Post
from sexton.contain.startup import say
from sexton.contain.trees import marks
from sexton.wire import values
from sexton.worker import current, shared
from sexton.worker.baseline import Baseline
from sexton.worker.cancelled import Cancelled
from sexton.worker.leftovers import ByMark, BySubreaper
from sexton.worker.logs import Logs
from sexton.worker.meter import Meter
from sexton.worker.namespace import Namespace

_TERM_S = 1.0
_LONGEST_TEXT = 64 << 10


def serve_forks(
    settings: tuple[str, str, bool, int], preload: tuple[list[str], bytes, list[bytes], int] | None
) -> None:
    if preload:
        names, cwd, path, _ = preload
        with suppress(BaseException):  # each worker then fails in the same way, and says so
            os.chdir(cwd)
            sys.path[:] = map(os.fsdecode, path)
            for name in names:
                __import__(name)
        _flush()
    gc.freeze()  # or each worker's first collection would copy every page
    forkserver.serve(*settings, lambda *handed: Worker(*handed).run())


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


class Worker:
    def __init__(self, post: Post, channel: int, tickets: int, external: bool = False) -> None:
        self._pid = os.getpid()
        self._external = external
        self._scratch = post.scratch
        self._finalizer: Callable[[], object] | None = None
        self._blobs = post.blobs
        self._channel = Channel(channel)
        self._tickets = Tickets(tickets)
        self._leftovers = BySubreaper() if post.subreaper else ByMark(post)
        self._namespace = Namespace(post.blobs)
        shared.loader = self._namespace.load
        self._running = current.Running(self._channel.send, f"{post.instance}/door", post.scratch)
        current.running = self._running
        self._cached: tuple[values.Stored, Callable[..., object]] | None = None
        self._in_user_code = False
        self._terminated = self._has_served = False
        self._calls_left: int | None = None
        self._handler = self._on_sigterm

    def run(self) -> NoReturn:
        signal.signal(signal.SIGTERM, self._handler)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(after_in_child=self._after_fork)
        self._channel.send("hello", self._pid)
        with suppress(KeyboardInterrupt):
            frames = self._frames()
            setup = next(frames, None)
            more = setup is not None and self._set_up(Setup(*setup))
            for frame in frames:
                if more and self._tickets.claim(frame[0]):
                    more = self._serve(*frame)
            if self._finalizer and not self._terminated:
                time.sleep(_TERM_S)  # for the SIGTERM that follows, lest it hit what that starts
        self._close_up()
        os._exit(0)

    def _close_up(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)
        finalizer, self._finalizer = self._finalizer, None
        if finalizer:
            ok, error = self._guard(finalizer)
            if not ok:
                say(f"a worker's finalizer failed:\n{_describe(error)}")
        _flush()
        # To whatever it runs under. One that ran no call would only spoil the last one's profile.
        if self._external and self._has_served:
            raise SystemExit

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
        self._terminated = False
        self._close_up()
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
        if self._terminated and isinstance(outcome[1], Cancelled | _Failure):
            self._die()
        return outcome

    @staticmethod
    def _leave_fork(ok: bool, value: Any) -> NoReturn:
        _flush()
        code = (value.code or 0) if isinstance(value, SystemExit) else int(not ok)
        os._exit(code if isinstance(code, int) else 1)

    def _set_up(self, setup: Setup) -> bool:
        self._calls_left, memory = setup.max_tasks, setup.memory
        self._logs = Logs(setup.logs, self._blobs) if setup.logs else None
        ok, error = self._guard(self._initialize, setup)
        _flush()
        if self._terminated:
            self._die()
        if ok:
            self._meter = Meter(memory)
            self._channel.send("ready")
        else:
            self._channel.send("broken", _describe(error))
        return ok

    def _initialize(self, setup: Setup) -> None:
        env = setup.env | marks() | {b"SEXTON_SCRATCH": os.fsencode(self._scratch)}
        os.environb.clear()
        os.environb.update(env)
        time.tzset()
        # An external worker is there for its own packages, so those come before the client's.
        own = [os.path.abspath(entry) for entry in sys.path[1:]] if self._external else []
        os.chdir(setup.cwd)
        path = list(map(os.fsdecode, setup.path))
        sys.path[:] = dict.fromkeys([*path[:1], *own, *path[1:]])
        sys.argv[:] = map(os.fsdecode, setup.argv)
        if random := sys.modules.get("numpy.random"):
            random.seed()  # or every fork would draw the same numbers
        if setup.authkey:
            __import__("multiprocessing").current_process().authkey = setup.authkey
        for name in setup.preload:
            __import__(name)
        if setup.initializer is not None:
            self._finalizer = self._namespace.initialize(setup.initializer)
        if setup.initializer is not None or setup.preload:
            self._leftovers.adopt()
        self._baseline = Baseline()
        self._baseline.take()

    def _serve(self, ticket: int, job: int, number: int, *call: Any) -> bool:
        """Returns False if this was the worker's last call."""
        began, self._has_served = time.monotonic(), True
        self._baseline.name_job(job, number)
        running = self._running
        running.attempt = ticket
        ok, value = self._guard(self._call, *call)
        if running.at_end:
            running.end()
        running.attempt = 0
        _flush()
        restored = self._baseline.restore()
        ok, stored, error = self._store(ticket, ok, value)
        del value  # a destructor may end a process
        leftovers = self._leftovers.count()
        if not leftovers:
            scratch.renew(self._scratch)
        if self._calls_left is not None:
            self._calls_left -= 1
        last = bool(leftovers) or self._calls_left == 0 or self._terminated or not restored
        printed = self._logs.take(ticket) if self._logs else None
        usage = self._meter.read(time.monotonic() - began)
        last = last or self._meter.is_bloated()
        self._channel.send("result", ticket, usage, ok, stored, error, leftovers, last, printed)
        return not last

    def _call(
        self,
        code: values.Stored,
        arguments: values.Stored,
        reusable: bool,
        cwd: bytes | None,
        in_scratch: bool,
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
        if self._terminated:  # an import may have swallowed it
            raise Cancelled
        if len(sys.modules) != modules:
            self._baseline.take()  # what a module sets up as it is imported is meant to stay
        if cwd is not None:
            try:
                os.chdir(cwd)
            except OSError as error:
                raise _Failure(f"cannot enter the directory {os.fsdecode(cwd)!r}") from error
            if in_scratch:
                os.environb[b"SEXTON_SCRATCH"] = cwd
        return function(*args, **kwargs)

    def _load(self, stored: values.Stored, what: str) -> Any:
        try:
            return self._namespace.load(stored)
        except Exception as error:
            where = f"the worker on node {os.environ.get('SEXTON_NODE')}"
            raise _Failure(f"its {what} could not be unpickled in {where}") from error

    def _store(self, ticket: int, ok: bool, value: Any) -> tuple[bool, values.Stored | None, str]:
        """A failure comes with its traceback. One of ours has no value, and a sentence first."""
        if ok and (value is None or values.are_plain(value if type(value) is tuple else [value])):
            return True, pickle.dumps(value), ""
        if not ok and isinstance(value, _Failure) and value.__cause__:
            return False, None, self._explain(str(value), value.__cause__)
        if not ok and isinstance(value, ImportError):
            value.add_note(f"(on node {os.environ.get('SEXTON_NODE')})")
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
