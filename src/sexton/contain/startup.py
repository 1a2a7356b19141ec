"""Resets what a process inherits from whoever started it, so that none of it reaches a job."""

import gc
import os
import resource
import signal
from collections.abc import Iterable
from contextlib import suppress

from sexton.contain import shortage

_SPARE_DESCRIPTORS = 12


def start_clean(private_fds: Iterable[int]) -> None:
    """It also makes the process wait out shortages."""
    shortage.start_waiting(spares=0)
    for fd in private_fds:
        os.set_inheritable(fd, False)
    for signum in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        with suppress(OSError):  # SIGKILL and SIGSTOP
            signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    # Each open takes the lowest free number, which fills in a closed stdout or stderr.
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(null, True)
    os.dup2(null, 0)
    os.close(null)
    shortage.start_waiting(_SPARE_DESCRIPTORS)
    os.chdir("/")
    # What is imported stays, and messages make no cycles, so the collector has little to find.
    gc.freeze()
    gc.set_threshold(50_000)


def signal_pipe() -> tuple[int, int]:
    """A pipe that gets the number of each signal that has a handler."""
    read_end, write_end = shortage.retry(os.pipe)
    os.set_blocking(write_end, False)
    signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
    return read_end, write_end


def raise_file_limit() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def say(text: str) -> None:
    """Writes a line to stderr, which may be closed."""
    with suppress(OSError):
        os.write(2, f"sexton: {text}\n".encode(errors="backslashreplace"))
