"""The two ways to find a tree's processes: by walking down from its root, and by their marks."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from sexton.contain.entry import HIDDEN
from sexton.contain.process import Process, ProcessEntry, find, is_hidden, table

# Unrelated processes may hang in their exit, or never stop coming and going.
_SCAN_TIMEOUT_S = 1.0
_PAUSE_S = 0.0005


def descendants(root: int, spare: Collection[int] = ()) -> Iterator[ProcessEntry]:
    """Walks down from `root`, leaving out the subtrees of the pids in `spare`."""
    pending: list[tuple[Process | None, list[int]]] = [(None, table.children(root))]
    while pending:
        parent, pids = pending.pop()
        for pid in pids:
            if pid in spare:
                continue
            entry = table.read(pid) or _hidden_child(pid, parent.pid if parent else root)
            if entry is None or entry.dead:
                continue
            # The pid may have been reused since it was listed. It is ours if it is now the
            # root's child, or the child of a member that still is who it was.
            if entry.parent == root or (parent and entry.parent == parent.pid and _is_same(parent)):
                # Listed first: the caller may kill it, which moves its children elsewhere.
                pending.append((entry.process, _children(entry.process)))
                yield entry


def _hidden_child(pid: int, parent: int) -> ProcessEntry | None:
    if table.may_hide() and is_hidden(pid) and pid in table.children(parent):
        return ProcessEntry(Process(pid, HIDDEN), parent, pid, dead=False)
    return None


def _is_same(process: Process) -> bool:
    return is_hidden(process.pid) if process.start == HIDDEN else find(process) is not None


def _children(process: Process) -> list[int]:
    """The hidden children of a hidden process show only once it has died."""
    if process.start == HIDDEN:
        return [entry.process.pid for entry in table.everyone() if entry.parent == process.pid]
    return table.children(process.pid)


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
        # The scan that is under way.
        self.may_have_missed = False
        self._entries: dict[int, ProcessEntry] = {}
        self._judged: set[int] = set()
        self._unread: list[Process] = []
        self._deadline = math.inf

    def __call__(self, enough: Callable[[list[ProcessEntry]], object] = any) -> list[ProcessEntry]:
        """Looks until it has found `enough`, or nobody can have been missed."""
        while True:
            members = self.look(enough)
            if not self.may_have_missed:
                return members
            if self._unread:
                time.sleep(_PAUSE_S)

    def look(self, enough: Callable[[list[ProcessEntry]], object] = any) -> list[ProcessEntry]:
        """One pass over the table. While `may_have_missed`, the next one goes on with the scan.

        One pass proves little. A process that was listed may fork and exit before it is read, and
        one in the middle of `exec` or of its exit shows no mark.
        """
        if not self.may_have_missed:
            self._entries, self._judged, self._deadline = {}, set(self._spare), math.inf
        any_died, self._unread = self._read_new(self._entries, self._judged)
        members = self._members(self._entries.values())
        self.may_have_missed = not enough(members) and bool(any_died or self._unread)
        self._deadline = min(self._deadline, time.monotonic() + _SCAN_TIMEOUT_S)
        if self.may_have_missed and time.monotonic() >= self._deadline:
            self._given_up.update(self._unread)
            self.may_have_missed = False
        is_ours = any(entry.group == self.group for entry in self._entries.values())
        if not (is_ours or self.may_have_missed):
            self.group = None  # its number is free for any other process from now on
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
            is_in_group = entry.group in members or entry.group == self.group
            if is_in_group or entry.process in self.known or entry.parent in members:
                members[entry.process.pid] = entry
        self.known = {entry.process for entry in members.values()}
        return [entry for entry in members.values() if not entry.dead]
