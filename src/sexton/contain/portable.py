"""The process table of macOS and the BSDs, read through psutil. It mirrors `linux`."""

import os
from contextlib import suppress

import psutil

from sexton.contain.entry import Process, ProcessEntry


def read(pid: int) -> ProcessEntry | None:
    with suppress(psutil.Error, OSError):
        found = psutil.Process(pid)
        process = Process(pid, round(found.create_time() * 1000))
        dead = found.status() == psutil.STATUS_ZOMBIE
        return ProcessEntry(process, found.ppid(), os.getpgid(pid), dead)
    return None


def clock() -> int | None:
    """Start times here are too precise to be derived from the clock."""
    return None


def everyone() -> list[ProcessEntry]:
    return [entry for pid in pids() if (entry := read(pid))]


def children(pid: int) -> list[int]:
    return [entry.process.pid for entry in everyone() if entry.parent == pid]


def may_hide() -> bool:
    return False


def environment(pid: int) -> list[bytes] | None:
    try:
        variables = psutil.Process(pid).environ()
    except psutil.NoSuchProcess:
        return None
    except (psutil.Error, OSError):
        return []
    return [os.fsencode(f"{name}={value}") for name, value in variables.items()]


def resident_bytes(pid: int) -> int:
    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).memory_info().rss
    return 0


own_bytes = resident_bytes
pids = psutil.pids


def boot() -> str:
    """Start times here are dates, which no other boot repeats."""
    return ""


def namespace() -> str:
    return ""


def name(pid: int) -> str:
    with suppress(psutil.Error):
        return str(psutil.Process(pid).name())
    return ""
