"""Linux's process table, read from /proc."""

import os
import time
from functools import cache

from sexton.contain import shortage
from sexton.contain.entry import Process, ProcessEntry

_TICK_NS = 10**9 // os.sysconf("SC_CLK_TCK")
_READ_BYTES = 4096
_PF_KTHREAD = 0x00200000
# Needs CONFIG_PROC_CHILDREN. Without it, the whole table is read.
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")


def _read_file(path: str) -> bytes:
    fd = os.open(path, os.O_RDONLY)  # `open` would add a third to the cost of the read
    try:
        return b"".join(iter(lambda: os.read(fd, _READ_BYTES), b""))
    finally:
        os.close(fd)


def _contents(path: str) -> bytes:
    """Empty if the process is gone, or is not ours to look at."""
    try:
        return shortage.retry(_read_file, path)
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def _stat(pid: int, proc: str = "/proc") -> list[bytes]:
    """From the third field on. The name comes in parentheses and may itself hold any character."""
    return _contents(f"{proc}/{pid}/stat").rpartition(b")")[2].split()


def _threads(pid: int, proc: str = "/proc") -> list[int]:
    try:
        return list(map(int, shortage.retry(os.listdir, f"{proc}/{pid}/task")))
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


def pids(proc: str = "/proc") -> list[int]:
    return [int(name) for name in shortage.retry(os.listdir, proc) if name.isdigit()]


def everyone() -> list[ProcessEntry]:
    return [entry for pid in pids() if (entry := read(pid))]


def children(pid: int, proc: str = "/proc") -> list[int]:
    """A hint: Linux may skip a child when a sibling is reaped during the read."""
    if not _LISTS_CHILDREN:
        return [each for each in pids(proc) if _stat(each, proc)[1:2] == [b"%d" % pid]]
    threads = _threads(pid, proc)
    lists = (_contents(f"{proc}/{pid}/task/{thread}/children") for thread in threads)
    return [int(child) for listed in lists for child in listed.split()]


@cache
def may_hide() -> bool:
    """With `hidepid`, /proc leaves out even a child of ours that is setuid or not dumpable."""
    return b"hidepid=" in _contents("/proc/self/mountinfo")


def pids_of(pid: int, proc: str) -> list[int]:
    """A process's pid in the namespace of `proc`, and in each one below. Empty if it is gone."""
    line = _contents(f"{proc}/{pid}/status").partition(b"\nNSpid:")[2].partition(b"\n")[0]
    return list(map(int, line.split()))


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


def name(pid: int) -> str:
    """Of its program, cut to 15 bytes. Empty if it is gone."""
    return os.fsdecode(_contents(f"/proc/{pid}/comm").rstrip(b"\n"))
