"""The run directory, which is private to a running sexton, and the sweep after all its owners died.

The directory holds a lock, a record for each keeper and fork server, and large values in transit.
Its owners hold the lock, so the kernel says when they are gone and nobody has a stale file to
remove. Its random name is also the mark in the environment of every process that they start.
"""

import fcntl
import os
import re
import signal
import stat
import time
from collections.abc import Iterable
from contextlib import suppress

from sexton.contain.containment import MARK_PREFIX
from sexton.contain.directories import remove_tree, run_prefix
from sexton.contain.members import Marked
from sexton.contain.process import Process, is_alive, send, table
from sexton.contain.sweep import STUCK_AFTER_S, Sweep

_RECORD = "keeper-"
AGENT_SOCKET = "door"
_MAX_SHORT_ROOT = 60  # leaves room in the path of a socket
# The exit status of an agent that gave up on a stuck process, and left its records.
STUCK_STATUS = 3


def _roots() -> list[str]:
    chosen = os.environ.get("TMPDIR", "")
    usable = os.path.isdir(chosen) and os.access(chosen, os.W_OK)
    return [os.path.abspath(chosen), "/tmp"] if usable else ["/tmp"]


def machine() -> list[str]:
    return [os.uname().nodename, table.boot(), table.namespace()]


def node_name() -> str:
    return re.sub(r"[^\w.-]|^[.-]|^$", "_", os.uname().nodename)[:100]


def new_path(*, short: bool = False) -> str:
    roots = [root for root in _roots() if not short or len(os.fsencode(root)) <= _MAX_SHORT_ROOT]
    return os.path.join(roots[0], run_prefix() + os.urandom(8).hex())


def create(*, short: bool = False) -> tuple[str, int]:
    """Makes a directory. It counts as in use while any copy of the returned descriptor is open."""
    os.mkdir(path := new_path(short=short), 0o700)
    return path, take_lock(path)


def take_lock(path: str) -> int:
    # Locked before it gets its name, so that no sweep can find it unlocked.
    lock = os.open(f"{path}/new", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.write(lock, os.fsencode("\n".join(machine())))
        os.rename(f"{path}/new", f"{path}/lock")
    except OSError:
        os.close(lock)
        raise
    return lock


def mark_name(path: str) -> str:
    return MARK_PREFIX + path.rpartition("-")[2]


def record_path(path: str, mark: str) -> str:
    return f"{path}/{_RECORD}{mark}"


def write_record(path: str, processes: Iterable[Process]) -> None:
    """The keeper or fork server comes first. Lines have one width, so old ones stay whole."""
    with suppress(OSError):  # a full disk must not cost a running job its keeper
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.write(fd, b"".join(b"%10d %20d\n" % process for process in processes))
        finally:
            os.close(fd)


def read_record(path: str) -> list[Process]:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        found = re.findall(rb"(?m)^ *(\d+) +(\d+)\n", file.read())
        return [Process(int(pid), int(start)) for pid, start in found]
    return []


def records(path: str) -> list[str]:
    with suppress(FileNotFoundError):
        return [f"{path}/{name}" for name in os.listdir(path) if name.startswith(_RECORD)]
    return []


def clear(path: str) -> list[int]:
    """Ends the processes of a run directory that has no agent, and removes it.

    Returns the pids that outlived SIGKILL. The directory then stays, for the next start.
    """
    # A live keeper or fork server sees more than the marks show, and is sweeping. Let it finish.
    keepers = [record[0] for record in map(read_record, records(path)) if record]
    for keeper in keepers:
        send(keeper, signal.SIGCONT)
    deadline = time.monotonic() + STUCK_AFTER_S + 1
    while any(map(is_alive, keepers)) and time.monotonic() < deadline:
        time.sleep(0.002)

    tree = Marked(mark_name(path) + "=")
    tree.known = {process for record in records(path) for process in read_record(record)}
    sweep = Sweep(tree, 0)
    while tree():
        time.sleep(max(0, sweep.due - time.monotonic()))
        if sweep.step():
            return [process.pid for process in sweep.stuck]
    remove_tree(path)
    return []


def clear_own(path: str) -> list[int]:
    """As `clear`, for a directory whose agent is known to be dead, wherever it lies."""
    try:
        return clear(path) if _is_private(path) else []
    except FileNotFoundError:
        return clear(path)  # its processes still have its mark


def remove(path: str) -> None:
    """For a directory whose owner started no process, and is known to be dead."""
    with suppress(OSError):
        if os.path.basename(path).startswith(run_prefix()) and _is_private(path):
            remove_tree(path)


def _is_private(path: str) -> bool:
    """If not, somebody else chose this name, and their records prove nothing."""
    found = os.lstat(path)
    is_ours = found.st_uid == os.geteuid()
    return is_ours and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o077


def clear_abandoned() -> None:
    """Clears every run directory of this user, on this machine, whose owners are all dead."""
    for root in dict.fromkeys(_roots()):
        with suppress(OSError):
            for name in os.listdir(root):
                # A job that outlived its agent may itself be our client.
                if name.startswith(run_prefix()) and mark_name(name) not in os.environ:
                    with suppress(OSError):  # in use, or just removed
                        _clear_if_abandoned(f"{root}/{name}")


def _clear_if_abandoned(path: str) -> None:
    if not _is_private(path):
        return
    with open(f"{path}/lock", "r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        theirs, ours = os.fsdecode(lock.read()).split("\n"), machine()
        if theirs == ours:
            clear(path)
        elif theirs[:1] == ours[:1] and theirs[1:2] != ours[1:2]:
            remove_tree(path)  # from before a reboot: its pids name other processes now
