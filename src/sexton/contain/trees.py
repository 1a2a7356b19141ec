"""Which processes are a job's: the two containments.

Under `subreaper`, orphans become their keeper's children, so nothing can leave the tree. Under
`group`, a process is known by its group, its parent or a mark in its environment, and one that
sheds all three escapes.
"""

import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator

from sexton.contain.process import Entry, Process, find, table

# Lists the live members of a tree, parents before their children.
Tree = Callable[[], Iterable[Entry]]

MARK_PREFIX = "SEXTON_MARK_"
MARK_WIDTH = 12
_PR_SET_CHILD_SUBREAPER = 36


def containment() -> str:
    """The containment that this process's environment asks for."""
    offered = ["subreaper", "group"] if sys.platform == "linux" else ["group"]
    chosen = os.environ.get("SEXTON_CONTAINMENT") or offered[0]
    if chosen not in offered:
        raise ValueError(f"SEXTON_CONTAINMENT is {chosen!r}, but must be {' or '.join(offered)}")
    return chosen


def become_subreaper() -> None:
    """Orphans among this process's descendants become its children. A fork does not inherit it."""
    import ctypes

    arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *arguments):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper; set SEXTON_CONTAINMENT=group")


def marks() -> dict[bytes, bytes]:
    """This process's marks, to pass on. There are several when a job has a pool of its own."""
    prefix = MARK_PREFIX.encode()
    return {name: value for name, value in os.environb.items() if name.startswith(prefix)}


def set_mark(name: str, value: str) -> None:
    """Overwrites the mark in place, where other processes see it. `setenv` would hide a copy."""
    import ctypes

    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    assert len(value) == len(os.environ[name])
    ctypes.memmove(getenv(name.encode()), value.encode(), len(value))
    os.environ[name] = value


def descendants(root: int, spare: Collection[int] = ()) -> Iterator[Entry]:
    """Walks down from `root`, leaving out the subtrees of the pids in `spare`."""
    pending: list[tuple[Process | None, list[int]]] = [(None, table.children(root))]
    while pending:
        parent, pids = pending.pop()
        for pid in pids:
            entry = None if pid in spare else table.read(pid)
            if entry is None or entry.dead:
                continue
            # The pid may have been reused since it was listed. It is ours if it is now the
            # root's child, or the child of a member that still is who it was.
            if entry.parent == root or (parent and entry.parent == parent.pid and find(parent)):
                # Listed first: the caller may kill it, which moves its children elsewhere.
                pending.append((entry.process, table.children(pid)))
                yield entry


class Marked:
    """The processes that carry a mark or were recorded, with their children and groups."""

    def __init__(self, mark: str, spare: Collection[int] = ()) -> None:
        self._mark = mark.encode()
        self._spare = spare
        # Remembered between looks, as a member's children outlive the parent that proved them.
        self.known: set[Process] = set()
        self.group: int | None = None

    def __call__(self) -> list[Entry]:
        entries = [entry for entry in table.everyone() if entry.process.pid not in self._spare]
        entries.sort(key=lambda entry: (entry.process.start, entry.process.pid))
        if all(entry.group != self.group for entry in entries):
            self.group = None  # its number is free for a stranger from now on
        members: dict[int, Entry] = {}
        for entry in entries:
            if (
                entry.process in self.known
                or entry.parent in members
                or entry.group in members
                or entry.group == self.group
                or any(text.startswith(self._mark) for text in table.environment(entry.process.pid))
            ):
                members[entry.process.pid] = entry
        self.known = {entry.process for entry in members.values()}
        return [entry for entry in members.values() if not entry.dead]
