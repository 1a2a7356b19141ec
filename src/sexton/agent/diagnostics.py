"""Lists processes for people and for the audit. That reads the process table, so use a thread."""

import os
from collections.abc import Collection
from contextlib import suppress

from sexton.agent.keeper_handle import KeeperHandle
from sexton.contain import rundir
from sexton.contain.containment import Containment
from sexton.contain.process import Process, is_alive, table
from sexton.model.units import printable
from sexton.protocol import agent as ap

_MAX_LISTED = 200
_MAX_COMMAND = 300

# With the mark of the slot that it may be in, and the job that its environment names.
MarkedProcess = tuple[Process, str | None, int]


def list_processes(query_id: int, keeper: KeeperHandle | None) -> ap.ProcessList:
    import psutil

    entries, listed = [], []
    with suppress(OSError):
        entries = keeper.members() if keeper else []
    for entry in entries[:_MAX_LISTED]:
        with suppress(psutil.Error, OSError):
            found = psutil.Process(entry.process.pid)
            command = printable((" ".join(found.cmdline()) or found.name())[:_MAX_COMMAND])
            usage = sum(found.cpu_times()[:2]), found.memory_info().rss
            listed.append(ap.ProcessInfo(found.pid, entry.parent, found.status(), *usage, command))
    return ap.ProcessList(query_id, listed, len(entries))


def scan(run_dir: str, containment: type[Containment]) -> list[MarkedProcess]:
    """The processes that carry this agent's mark, and name a job."""
    prefix = f"{rundir.mark_name(run_dir)}=".encode()
    found: list[MarkedProcess] = []
    for entry in table.everyone():
        pid = entry.process.pid
        variables = table.environment(pid) or []
        marks = [text.removeprefix(prefix) for text in variables if text.startswith(prefix)]
        job = next((text[11:] for text in variables if text.startswith(b"SEXTON_JOB=")), b"")
        if marks and job.isdigit() and len(job) < 19 and not entry.dead and pid != os.getpid():
            # A slot serves many jobs under one mark, so that must not excuse one outside its tree.
            mark = None if containment.is_outside(pid) else marks[0].decode("latin-1")
            found.append((entry.process, mark, int(job)))
    return found


def strays(
    found: list[MarkedProcess], busy: Collection[str], own: Collection[int], jobs: Collection[int]
) -> list[ap.Stray]:
    """Judged on the loop, after the scan: a job that is no longer held had no process by then.

    `busy` are the marks of slots in which something may run, and `own` the agent's own children.
    """
    return [
        ap.Stray(process.pid, process.start, job)
        for process, mark, job in found
        if job not in jobs and mark not in busy and process.pid not in own and is_alive(process)
    ]
