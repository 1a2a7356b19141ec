"""Sheds what a process inherits from whoever started it, so that none of it reaches a job."""

import gc
import os
import signal
from collections.abc import Iterable
from contextlib import suppress


def start_clean(private_fds: Iterable[int]) -> None:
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
    os.chdir("/")
    # What is imported stays, and messages make no cycles, so the collector has little to find.
    gc.freeze()
    gc.set_threshold(50_000)


def say(text: str) -> None:
    """Nobody may be left to read it."""
    with suppress(OSError):
        os.write(2, f"sexton: {text}\n".encode(errors="backslashreplace"))
