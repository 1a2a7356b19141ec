"""Describes the processes of a running attempt, for those who want to look at them."""

from contextlib import suppress

from sexton.agent.keeper_handle import KeeperHandle
from sexton.model.units import printable
from sexton.protocol.agent import ProcessInfo, ProcessList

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
