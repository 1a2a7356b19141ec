"""Learns, at next to no cost, whether Python code has done anything that may outlast its call.

Most such functions raise an audit event. The others are replaced by ones that do as they would.
Native code is not seen.
"""

import _signal  # type: ignore[import-not-found]
import os
import posix
import signal
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

_SETTING = "a function that raises no audit event"
_EVENTS = dict.fromkeys([
    _SETTING, "_thread.start_joinable_thread", "_thread.start_new_thread", "ctypes.dlopen",
    "ctypes.dlsym", "fcntl.fcntl", "import", "open", "os.chdir", "os.chmod", "os.fork",
    "os.forkpty", "os.link", "os.mkdir", "os.posix_spawn", "os.putenv", "os.rename", "os.rmdir",
    "os.symlink", "os.system", "os.unsetenv", "resource.prlimit", "resource.setrlimit",
    "socket.bind", "sqlite3.connect", "subprocess.Popen",
])  # fmt: skip
_UNAUDITED = {
    (os, posix): (
        "close", "closerange", "dup2", "nice", "sched_setaffinity", "setegid", "seteuid", "setgid",
        "setpriority", "setregid", "setresgid", "setresuid", "setreuid", "setsid", "setuid",
        "umask",
    ),
    (signal, _signal): ("alarm", "setitimer"),
    (_signal,): ("pthread_sigmask", "signal"),
    (sys,): ("setrecursionlimit",),
}  # fmt: skip

# The events that have not come since `forget`. Its `pop` is the audit hook: that is quicker than a
# Python function, and keeps none of an event's arguments alive.
unseen: dict[str, Any] = dict(_EVENTS)
WATCHED = len(_EVENTS)


class _Watched:
    """Like the built-in function that it stands for, it pickles by name and is no method."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self.__name__ = self.__qualname__ = function.__name__
        self.__module__, self.__doc__ = function.__module__, function.__doc__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        unseen.pop(_SETTING, None)
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def replace_functions() -> None:
    """Call it before the user's modules are imported, as they may keep their own names for them."""
    for modules, names in _UNAUDITED.items():
        for name in (each for each in names if hasattr(modules[-1], each)):
            watched = _Watched(getattr(modules[-1], name))
            for module in modules:
                setattr(module, name, watched)


@cache
def listen() -> None:
    """A hook cannot be removed, so only a worker that runs ranges gets one."""
    sys.addaudithook(unseen.pop)


def forget() -> None:
    unseen.update(_EVENTS)
