"""Linux's process table, read from /proc."""

import os
import time

from sexton.contain.entry import Process, ProcessEntry

_TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_READ_BYTES = 4096
_PF_KTHREAD = 0x00200000
# Needs CONFIG_PROC_CHILDREN. Without it, the whole table is read.
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def _contents(path: str) -> bytes:
    """Empty if the process is gone, or is not ours to look at."""
    try:
        fd = os.open(path, os.O_RDONLY)  # `open` would add a third to the cost of the read
        try:
            return b"".join(iter(lambda: os.read(fd, _READ_BYTES), b""))
        finally:
            os.close(fd)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def _stat(pid: int) -> list[bytes]:
    """From the third field on. The name comes in parentheses and may itself hold any character."""
    return _contents(f"/proc/{pid}/stat").rpartition(b")")[2].split()


def _threads(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return []


def read(pid: int) -> ProcessEntry | None:
    fields = _stat(pid)
    if not fields:
        return None
    # A process whose first thread has exited shows as a zombie while the others run on.
    dead = fields[0] in b"ZX" and int(fields[17]) <= 1
    return ProcessEntry(Process(pid, int(fields[19])), int(fields[1]), int(fields[2]), dead)


def clock() -> int | None:
    """Now, in the unit of start times."""
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // _TICK_NS


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def everyone() -> list[ProcessEntry]:
    return [entry for pid in pids() if (entry := read(pid))]


def children(pid: int) -> list[int]:
    """A hint: Linux may skip a child when a sibling is reaped during the read."""
    if not _LISTS_CHILDREN:
        return [entry.process.pid for entry in everyone() if entry.parent == pid]
    lists = (_contents(f"/proc/{pid}/task/{thread}/children") for thread in _threads(pid))
    return [int(child) for listed in lists for child in listed.split()]


def environment(pid: int) -> list[bytes] | None:
    """The NAME=value strings with which the process's program was started.

    None if they cannot be told now: it is between two programs, exiting or gone.
    """
    text = _contents(f"/proc/{pid}/environ")
    if len(text) % _READ_BYTES == 0:  # an `exec` or exit ends the file between two reads
        fields = _stat(pid)
        if not fields:
            return None
        if fields[0] == b"Z" and len(threads := _threads(pid)) > 1 and threads[0] == pid:
            return environment(threads[1])
        # `startcode` is 0 with no memory, and until `exec` has put the environment in place.
        has_program = fields[23] != b"0" or int(fields[6]) & _PF_KTHREAD
        if not has_program or len(text) != int(fields[48]) - int(fields[47]):
            return None
    return text.split(b"\0")


def resident_bytes(pid: int) -> int:
    fields = _contents(f"/proc/{pid}/statm").split()
    return int(fields[1]) * os.sysconf("SC_PAGE_SIZE") if fields else 0


def own_bytes(pid: int) -> int:
    """Counts a shared page in part. It is slow for a large process."""
    fields = _contents(f"/proc/{pid}/smaps_rollup").partition(b"\nPss:")[2].split()
    return int(fields[0]) << 10 if fields else resident_bytes(pid)


def boot() -> str:
    return _contents("/proc/sys/kernel/random/boot_id").decode().strip()


def namespace() -> str:
    """Pids mean something only to processes that agree on this."""
    return os.readlink("/proc/self/ns/pid")
