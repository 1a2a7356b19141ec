"""Describes the processes of a running attempt, for those who want to look at them."""

from contextlib import suppress

from sexton.agent.keeper_handle import Keeper
from sexton.model.units import printable
from sexton.protocol.agent import Member, Tree

_MOST_MEMBERS = 200
_LONGEST_COMMAND = 300


def look(question: int, keeper: Keeper | None) -> Tree:
    """It reads the process table, so it is for a thread."""
    import psutil

    entries, members = [], []
    with suppress(OSError):
        entries = keeper.members() if keeper else []
    for entry in entries[:_MOST_MEMBERS]:
        with suppress(psutil.Error, OSError):
            found = psutil.Process(entry.process.pid)
            command = printable((" ".join(found.cmdline()) or found.name())[:_LONGEST_COMMAND])
            cpu_s, size = sum(found.cpu_times()[:2]), found.memory_info().rss
            members.append(Member(found.pid, entry.parent, found.status(), cpu_s, size, command))
    return Tree(question, members, len(entries))
