"""Which processes are a job's: the two containments.

Under `subreaper`, orphans become their keeper's children, so nothing can leave the tree. Under
`group`, a process is known by its group, its parent or a mark in its environment, and one that
sheds all three escapes.
"""

import math
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from sexton.contain.process import Process, ProcessEntry, find, table

# Lists the live members of a tree, parents before their children.
Tree = Callable[[], Iterable[ProcessEntry]]

MARK_PREFIX = "SEXTON_MARK_"
MARK_WIDTH = 12
_PR_SET_CHILD_SUBREAPER = 36
# A stranger may hang in its exit, or strangers may never stop coming and going.
_PATIENCE_S = 1.0
_PAUSE_S = 0.0005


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


def descendants(root: int, spare: Collection[int] = ()) -> Iterator[ProcessEntry]:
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

    def __init__(self, mark: str, spare: Collection[int] = (), since: int = 0) -> None:
        """No member started before `since`."""
        self._mark = mark.encode()
        self._spare = spare
        self._since = since
        self._given_up: set[Process] = set()
        # Remembered between looks, as a member's children outlive the parent that proved them.
        self.known: set[Process] = set()
        self.group: int | None = None

    def __call__(self, enough: Callable[[list[ProcessEntry]], object] = any) -> list[ProcessEntry]:
        """Looks until it has found `enough`, or nobody can have been missed.

        One pass over the table proves little. A process that was listed may fork and exit before
        it is read, and one in the middle of `exec` or of its exit shows no mark.
        """
        entries: dict[int, ProcessEntry] = {}
        judged = set(self._spare)
        deadline = math.inf
        while True:
            any_died, unread = self._read_new(entries, judged)
            members = self._members(entries.values())
            if enough(members) or not (any_died or unread):
                break
            deadline = min(deadline, time.monotonic() + _PATIENCE_S)
            if time.monotonic() >= deadline:
                self._given_up.update(unread)
                break
            if unread:
                time.sleep(_PAUSE_S)
        if all(entry.group != self.group for entry in entries.values()):
            self.group = None  # its number is free for a stranger from now on
        return members

    def _read_new(
        self, entries: dict[int, ProcessEntry], judged: set[int]
    ) -> tuple[bool, list[Process]]:
        """Returns whether any was found dead, and those to be read again."""
        any_died, unread = False, []
        for pid in set(table.pids()) - judged:
            judged.add(pid)
            if (entry := table.read(pid)) is None:
                entries.pop(pid, None)
                any_died = True
                continue
            entries[pid], process = entry, entry.process
            if entry.dead:
                any_died = True
            elif process in self.known:
                continue
            elif (variables := table.environment(pid)) is not None:
                if any(text.startswith(self._mark) for text in variables):
                    self.known.add(process)
            elif process.start >= self._since and process not in self._given_up:
                judged.remove(pid)
                unread.append(process)
        return any_died, unread

    def _members(self, entries: Iterable[ProcessEntry]) -> list[ProcessEntry]:
        members: dict[int, ProcessEntry] = {}
        for entry in sorted(entries, key=lambda entry: (entry.process.start, entry.process.pid)):
            if (
                entry.process in self.known
                or entry.parent in members
                or entry.group in members
                or entry.group == self.group
            ):
                members[entry.process.pid] = entry
        self.known = {entry.process for entry in members.values()}
        return [entry for entry in members.values() if not entry.dead]
