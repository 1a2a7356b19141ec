"""Running short of processes, descriptors or kernel memory, which is waited out.

What a process means to keep, such as a slot or a connection, it asks for once. If that fails, the
work waits for a timer. What it needs only for a moment, such as a file in /proc, it asks for until
it gets it. A few spare descriptors keep the first kind from using up what the second needs.
"""

import builtins
import errno
import gc
import io
import math
import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sexton.contain import capacity

if TYPE_CHECKING:
    import threading

T = TypeVar("T")

_OF_FILES = (errno.EMFILE, errno.ENFILE)
_ERRNOS = (*_OF_FILES, errno.EAGAIN, errno.ENOMEM, errno.ENOBUFS, errno.ETOOMANYREFS)
_FIRST_GAP_S = 0.01
_MAX_GAP_S = 2.0
_START_PATIENCE_S = 5.0
# A shortage that lasts this long is worth a line on stderr.
NOTICE_S = 3.0
# The standard library opens files too, so these are replaced in place of wrapping every caller.
_OPENERS = ((os, "open"), (os, "listdir"), (os, "scandir"), (builtins, "open"), (io, "open"))
_open, _import = os.open, builtins.__import__  # as they are before that


class Unavailable(OSError):
    """A shortage for which the system has no errno of its own. Its text names the cause."""


class _Waiting:
    patience_s = 0.0  # a client is its user's process, and raises at once
    wanted = 0
    spares: list[int] = []  # noqa: RUF012 (there is no instance)
    replaced: list[tuple[object, str, Any]] = []  # noqa: RUF012


def is_shortage(error: BaseException) -> bool:
    return isinstance(error, OSError) and (error.errno in _ERRNOS or type(error) is Unavailable)


def _limit(kind: int) -> str:
    soft = resource.getrlimit(kind)[0]
    return "unlimited" if soft == resource.RLIM_INFINITY else f"{soft:,}"


def describe(error: OSError) -> str:
    """Names the limit that this process has met."""
    match error.errno:
        case errno.EAGAIN:
            limits = f"ulimit -u is {_limit(resource.RLIMIT_NPROC)}"
            if most := capacity.cgroup_tasks():
                limits += f", and the cgroup's pids.max is {most:,}"
            return f"the limit on processes and threads is reached ({limits})"
        case errno.EMFILE | errno.ETOOMANYREFS:
            limit = _limit(resource.RLIMIT_NOFILE)
            return f"the limit on open files is reached (ulimit -n is {limit})"
        case errno.ENFILE:
            return "the system's limit on open files is reached (fs.file-max)"
        case errno.ENOMEM | errno.ENOBUFS:
            return f"there is not enough memory (ulimit -v is {_limit(resource.RLIMIT_AS)})"
    return str(error)


def start_thread(thread: "threading.Thread") -> None:
    """Raises OSError, once the process's patience is over."""

    def start() -> None:
        try:
            thread.start()
        except RuntimeError:  # Python keeps the errno to itself
            raise no_process() from None

    retry(start)


def no_process() -> OSError:
    return OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))


def room_for_processes(most: int) -> int:
    """It finds out by starting threads, which count against every limit that processes do."""
    import threading

    done, started = threading.Event(), []
    with suppress(RuntimeError):
        for _ in range(most):
            (thread := threading.Thread(target=done.wait)).start()
            started.append(thread)
    done.set()
    for thread in started:
        thread.join()
    return len(started)


def no_descriptor() -> OSError:
    """For descriptors that were sent over a socket, and dropped."""
    return OSError(errno.EMFILE, os.strerror(errno.EMFILE))


def gaps() -> Iterator[float]:
    """The pauses between tries."""
    gap_s = _FIRST_GAP_S
    while True:
        yield gap_s
        gap_s = min(2 * gap_s, _MAX_GAP_S)


def renew_spares() -> None:
    """Call it before taking descriptors to keep. Raises OSError if there is no room for any."""
    while len(_Waiting.spares) < _Waiting.wanted:
        _Waiting.spares.append(_open(os.devnull, os.O_RDONLY))


def use_spare(error: OSError, *, keep_half: bool = False) -> bool:
    """Returns whether it has made room for one more descriptor."""
    if error.errno in _OF_FILES and len(_Waiting.spares) > keep_half * _Waiting.wanted // 2:
        with suppress(IndexError):  # another thread took the last
            os.close(_Waiting.spares.pop())
            return True
    return False


def retry(call: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Blocks until the call meets no shortage, or the process's patience is over."""
    try:
        return call(*args, **kwargs)
    except OSError as error:
        if not (_Waiting.patience_s and is_shortage(error)):
            raise
        last = error
    waited_s, pauses = 0.0, gaps()
    while True:
        if not use_spare(last):
            # Short, as nothing else goes on meanwhile.
            time.sleep(gap_s := next(pauses) / 10)
            waited_s += gap_s
            if waited_s - gap_s < NOTICE_S <= waited_s:
                with suppress(OSError):
                    os.write(2, f"sexton: pid {os.getpid()} waits: {describe(last)}\n".encode())
        try:
            return call(*args, **kwargs)
        except OSError as error:
            if waited_s > _Waiting.patience_s or not is_shortage(error):
                raise
            last = error


@contextmanager
def naming_the_limit(what: str) -> Iterator[None]:
    """For a client, which gives up. `what` is what it could not do."""
    try:
        yield
    except OSError as error:
        if is_shortage(error) and error.errno:
            raise OSError(error.errno, f"{what}: {describe(error)}") from None
        raise


def check_room(count: int = 1) -> None:
    """Raises OSError unless so many files can be opened now."""
    with ExitStack() as opened:
        for _ in range(count):
            opened.callback(os.close, _open(os.devnull, os.O_RDONLY))


def _import_once(*args: Any, **kwargs: Any) -> Any:
    try:
        return _import(*args, **kwargs)
    except ImportError as error:
        if error.path:  # the loader of native code gives no errno
            check_room()
        raise


def _import_waiting(*args: Any, **kwargs: Any) -> Any:
    try:
        return _import(*args, **kwargs)
    except (OSError, ImportError):
        return retry(_import_once, *args, **kwargs)


def import_main(module: str) -> None:
    """The first step of each of our processes."""
    _Waiting.patience_s = _START_PATIENCE_S
    gc.disable()  # imports make no garbage
    _import_waiting(module)
    gc.freeze()
    gc.enable()
    _Waiting.patience_s = 0.0


def start_waiting(spares: int) -> None:
    """From now on, this process waits out a shortage wherever it opens a file or imports."""
    _Waiting.patience_s, _Waiting.wanted = math.inf, spares
    if not _Waiting.replaced:
        _Waiting.replaced.append((builtins, "__import__", builtins.__import__))
        builtins.__import__ = _import_waiting
        for module, name in _OPENERS:
            original = getattr(module, name)
            _Waiting.replaced.append((module, name, original))
            setattr(module, name, waiting := partial(retry, original))
            for supported in (os.supports_dir_fd, os.supports_fd):  # shutil looks them up
                if original in supported:
                    supported.add(waiting)
    with suppress(OSError):
        renew_spares()


def stop_waiting(patience_s: float = 0.0) -> None:
    """For a process that runs its user's code. With `patience_s`, `retry` still waits so long."""
    _Waiting.patience_s, _Waiting.wanted = patience_s, 0
    while _Waiting.replaced:
        setattr(*_Waiting.replaced.pop())
    while _Waiting.spares:
        os.close(_Waiting.spares.pop())
