"""What the audit asks of a node: the processes that carry its mark and belong to nothing."""

import os
from collections.abc import Collection
from contextlib import suppress

from sexton.agent.keeper_handle import KeeperHandle
from sexton.contain import rundir
from sexton.contain.containment import containment
from sexton.contain.process import Process, is_alive, table
from sexton.model.units import printable
from sexton.protocol.agent import ProcessInfo, ProcessList, Stray

# With the job that it names, and the mark of the slot that it may be in.
Marked = tuple[Process, str | None, int | None]


def _is_outside(pid: int) -> bool:
    """It is provably no descendant. A parent that dies during the walk proves nothing."""
    while pid > 1 and pid != os.getpid():
        if (entry := table.read(pid)) is None:
            return False
        pid = entry.parent
    return pid != os.getpid()


def scan(directory: str) -> list[Marked]:
    """It reads the whole process table, so it is for a thread."""
    prefix = f"{rundir.mark_name(directory)}=".encode()
    found: list[Marked] = []
    subreaper = containment() == "subreaper"
    for entry in table.everyone():
        variables = table.environment(entry.process.pid) or []
        marks = [text.removeprefix(prefix) for text in variables if text.startswith(prefix)]
        jobs = [text[11:] for text in variables if text.startswith(b"SEXTON_JOB=")]
        if marks and not entry.dead and entry.process.pid != os.getpid():
            job = int(jobs[0]) if jobs and jobs[0].isdigit() and len(jobs[0]) < 19 else None
            # A slot serves many jobs under one mark, which so must not vouch for an outsider.
            outside = subreaper and _is_outside(entry.process.pid)
            found.append((entry.process, None if outside else marks[0].decode("latin-1"), job))
    return found


def strays(
    found: list[Marked], busy: Collection[str], own: Collection[int], jobs: Collection[int]
) -> list[Stray]:
    """Judged after the scan: a job that is no longer held had no process left by then.

    `busy` are the marks of slots in which something may run, and `own` the agent's own helpers.
    """
    return [
        Stray(process.pid, process.start, job)
        for process, mark, job in found
        if job is not None
        and job not in jobs
        and mark not in busy
        and process.pid not in own
        and is_alive(process)
    ]


_MAX_MEMBERS = 200
_MAX_COMMAND = 300


def look(question: int, keeper: KeeperHandle | None) -> ProcessList:
    """It reads the process table, so it is for a thread."""
    import psutil

    entries, members = [], []
    with suppress(OSError):
        entries = keeper.members() if keeper else []
    for entry in entries[:_MAX_MEMBERS]:
        with suppress(psutil.Error, OSError):
            found = psutil.Process(entry.process.pid)
            command = printable((" ".join(found.cmdline()) or found.name())[:_MAX_COMMAND])
            cpu_s, size = sum(found.cpu_times()[:2]), found.memory_info().rss
            members.append(
                ProcessInfo(found.pid, entry.parent, found.status(), cpu_s, size, command)
            )
    return ProcessList(question, members, len(entries))
