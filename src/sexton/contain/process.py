"""The identity of a process, and the only access to the platform's process table.

A pid alone names nobody, since pids are reused. Every signal to a process that is not the caller's
own child goes through `send`, which checks the start time first. A hidden process has none, so it
is signalled only straight after it was found among the children of a member.
"""

import os
import signal
import sys
from contextlib import suppress

from sexton.contain.entry import HIDDEN, Process, ProcessEntry

if sys.platform == "linux":
    from sexton.contain import linux as table
else:
    from sexton.contain import portable as table

__all__ = ["Process", "ProcessEntry", "table"]  # beside what is defined here


def identify(pid: int, not_before: int | None = None) -> Process:
    """Names a process that cannot vanish meanwhile: the caller, or a child not yet reaped.

    `not_before` is `table.clock()` from before its start. If the clock has not moved since, that
    is its start time, and reading /proc, which waits for the child's `exec`, is saved.
    """
    if not_before is not None and not_before == table.clock():
        return Process(pid, not_before)
    entry = table.read(pid)
    return entry.process if entry else Process(pid, 0)


def find(process: Process) -> ProcessEntry | None:
    entry = table.read(process.pid)
    return entry if entry and entry.process == process else None


def is_alive(process: Process) -> bool:
    entry = find(process)
    return entry is not None and not entry.dead


def is_hidden(pid: int) -> bool:
    """It exists, but the process table does not show it."""
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return table.read(pid) is None


def open_handle(process: Process) -> int | None:
    """A pidfd, or None where the system has none. Raises ProcessLookupError if it is gone."""
    try:
        handle = os.pidfd_open(process.pid)
    except (AttributeError, OSError):
        handle = None
    # Checked after opening, so that the handle is known to be this process's.
    if not (is_hidden(process.pid) if process.start == HIDDEN else find(process)):
        if handle is not None:
            os.close(handle)
        raise ProcessLookupError(process.pid)
    return handle


def send(process: Process, *signals: int) -> None:
    """Signals the process if it still exists. A refusal shows later, as a process that lives on."""
    with suppress(ProcessLookupError, PermissionError):
        handle = open_handle(process)
        try:
            for signum in signals:
                if handle is None:
                    os.kill(process.pid, signum)
                else:
                    signal.pidfd_send_signal(handle, signum)
        finally:
            if handle is not None:
                os.close(handle)
