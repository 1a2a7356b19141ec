"""Undoes what a call did to its own process, so that the next call starts clean.

This runs after every call, so each check is one of the cheapest that Python offers. Hence the
private `_signal` and `os.environ._data`: their public wrappers cost ten times as much.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from operator import call
from typing import Any

from sexton.script.copies import setup_check
from sexton.worker import changes

_SIGNALS = [number for number in range(1, 32) if number not in (_signal.SIGKILL, _signal.SIGSTOP)]
_LIMITS = ("AS", "CPU", "DATA", "FSIZE", "NOFILE", "NPROC", "STACK")
_TIMERS = (_signal.ITIMER_REAL, _signal.ITIMER_VIRTUAL, _signal.ITIMER_PROF)
_environ: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
# As they are before `changes` replaces them.
_dup2, _umask, _setitimer, _sigmask = os.dup2, os.umask, _signal.setitimer, _signal.pthread_sigmask


def _set_handlers(handlers: list[Any]) -> None:
    for number, handler in zip(_SIGNALS, handlers, strict=True):
        if _signal.getsignal(number) is not handler:
            _signal.signal(number, handler)


def _set_streams(streams: tuple[Any, ...]) -> None:
    sys.stdin, sys.stdout, sys.stderr = streams


def _lists() -> tuple[list[str], list[str]]:
    return sys.path[:], sys.argv[:]


def _set_lists(lists: tuple[list[str], list[str]]) -> None:
    sys.path[:], sys.argv[:] = lists


def _settings() -> dict[Callable[[], Any], Callable[[Any], object]]:
    """How to read each setting, and how to put it back."""
    settings: dict[Callable[[], Any], Callable[[Any], object]] = {
        os.geteuid: os.seteuid,
        os.getegid: os.setegid,
        lambda: list(map(_signal.getsignal, _SIGNALS)): _set_handlers,
        lambda: (sys.stdin, sys.stdout, sys.stderr): _set_streams,
        _lists: _set_lists,
        sys.getrecursionlimit: sys.setrecursionlimit,
        partial(os.getpriority, os.PRIO_PROCESS, 0): partial(os.setpriority, os.PRIO_PROCESS, 0),
    }
    for name in _LIMITS:
        limit = getattr(resource, f"RLIMIT_{name}")
        settings[partial(resource.getrlimit, limit)] = partial(resource.setrlimit, limit)
    if sys.platform == "linux":
        settings[partial(os.sched_getaffinity, 0)] = partial(os.sched_setaffinity, 0)
    return settings


def _directory() -> bytes:
    with suppress(OSError):
        return os.getcwdb()
    return b"."


class _InPlaceVariable:
    """An environment variable that changes with every call. `setenv` never frees an old value."""

    def __init__(self, name: bytes, room: int = 0) -> None:
        """It can hold a number, and `room` more bytes."""
        self.start = name + b"="
        self.memory = ctypes.create_string_buffer(self.start, len(name) + room + 32)
        self.install()

    def install(self) -> None:
        ctypes.CDLL(None).putenv(self.memory)

    def set(self, value: bytes) -> None:
        self.memory.value = self.start + value


class Baseline:
    def __init__(self, result_prefix: bytes) -> None:
        self._settings = _settings()
        self._job = _InPlaceVariable(b"SEXTON_JOB")
        self._attempt = _InPlaceVariable(b"SEXTON_ATTEMPT")
        self._result_prefix = result_prefix
        self._result: _InPlaceVariable | None = None  # the initializer is no job, and has none
        self._number = 0  # of the last attempt
        self._redirected: dict[int, int] = {}  # for this call: what each stream is to be again
        self._fds: list[int] = []
        self._env: dict[bytes, bytes] = {}
        self._values: list[Any] = []

    def take(self) -> None:
        """The process as it is now is what each call gets."""
        kept = self._redirected
        for fd in self._fds:
            if fd not in kept.values():
                os.close(fd)
        here = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
        self._fds = [*(kept.get(number) or os.dup(number) for number in range(3)), here]
        self._directory = _directory()
        self._env = dict(_environ)
        self._values = list(map(call, self._settings))
        self._mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, ())
        self._idle_timers = [timer for timer in _TIMERS if not any(_signal.getitimer(timer))]
        self._umask = os.umask(0o077)
        os.umask(self._umask)

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """Around an import, which happens only once. The call's own changes are still undone."""
        env, values = dict(_environ), list(map(call, self._settings))
        try:
            yield
        finally:
            for name in env.keys() - _environ.keys():
                self._env.pop(name, None)
            self._env.update(_environ.items() - env.items())
            for at, now in enumerate(map(call, self._settings) if self._values else ()):
                if now != values[at]:
                    self._values[at] = now

    def enter_directory(self) -> None:
        """By its name, which may have passed to a new directory since the last call."""
        try:
            os.chdir(self._directory)
        except OSError:
            os.fchdir(self._fds[3])

    def redirect(self, fds: dict[int, int]) -> None:
        """Until `restore`, even if a `take` comes first."""
        for number, fd in fds.items():
            self._redirected[number] = self._fds[number]
            os.dup2(fd, number)

    def name_job(self, attempt: int, job: int, number: int) -> None:
        if prefix := self._result_prefix:  # an agent of version 0.1.0 reads no results
            value = b"%s%d" % (prefix, attempt)
            _environ[b"SEXTON_RESULT"] = self._env[b"SEXTON_RESULT"] = value
            self._result = self._result or _InPlaceVariable(b"SEXTON_RESULT", len(prefix))
            self._result.set(value)
        value = _environ[b"SEXTON_JOB"] = self._env[b"SEXTON_JOB"] = b"%d" % job
        self._job.set(value)
        if number != self._number:
            value = _environ[b"SEXTON_ATTEMPT"] = self._env[b"SEXTON_ATTEMPT"] = b"%d" % number
            self._attempt.set(value)
            self._number = number

    def job_namer(self) -> Callable[[int, int], None]:
        """A quicker `name_job`, for after a first one. `expect_job` must come before `restore`."""
        assert self._result
        job_memory, job_start = self._job.memory, self._job.start
        result_memory, result_start = self._result.memory, self._result.start
        result_format = self._result_prefix.replace(b"%", b"%%") + b"%d"

        def name_job(attempt: int, job: int) -> None:
            value = _environ[b"SEXTON_RESULT"] = result_format % attempt
            result_memory.value = result_start + value
            value = _environ[b"SEXTON_JOB"] = b"%d" % job
            job_memory.value = job_start + value

        return name_job

    def expect_job(self, attempt: int, job: int) -> None:
        self._env[b"SEXTON_RESULT"] = b"%s%d" % (self._result_prefix, attempt)
        self._env[b"SEXTON_JOB"] = b"%d" % job

    def watch(self) -> Callable[[], bool]:
        """Returns a function that says whether Python code has left the process as it is now."""
        changes.forget()
        stdin, stdout, stderr, path, argv = sys.stdin, sys.stdout, sys.stderr, *_lists()
        unseen, watched = changes.unseen, changes.WATCHED
        return lambda: (
            len(unseen) == watched and sys.path == path and sys.argv == argv
            and sys.stdin is stdin and sys.stdout is stdout and sys.stderr is stderr
            and not (stdin.closed or stdout.closed or stderr.closed)
        )  # fmt: skip

    def restore(self) -> bool:
        """Returns False if something cannot be undone. The worker must then be replaced."""
        try:
            for timer in self._idle_timers:
                _setitimer(timer, 0)
            values = list(map(call, self._settings))
            if values != self._values:
                setters = self._settings.values()
                for put, now, was in zip(setters, values, self._values, strict=True):
                    if now != was:
                        put(was)
            _sigmask(_signal.SIG_SETMASK, self._mask)
            stdin, stdout, stderr, _ = self._fds
            _dup2(stdin, 0)
            _dup2(stdout, 1)
            _dup2(stderr, 2)
            self._redirected.clear()
            _umask(self._umask)
            if _environ != self._env:
                setup_check.on_undone("the environment")
                self._restore_environment()
            return not (sys.stdin.closed or sys.stdout.closed or sys.stderr.closed)
        except Exception:
            return False

    def _restore_environment(self) -> None:
        for name in _environ.keys() - self._env.keys():
            del os.environb[name]
        for name, value in self._env.items() - _environ.items():
            os.environb[name] = value
        self._job.install()
        self._attempt.install()
        if self._result:
            self._result.install()
        time.tzset()
