"""Which processes are a job's. Each way to tell is one subclass of `Containment`, in `KINDS`."""

import math
import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress

from sexton.contain.process import Process, ProcessEntry, find, table

MARK_PREFIX = "SEXTON_MARK_"
MARK_WIDTH = 12
_PR_SET_CHILD_SUBREAPER = 36
_WALL = 0x40000000  # Linux: wait also for children that were cloned with another exit signal
# Unrelated processes may hang in their exit, or never stop coming and going.
_SCAN_TIMEOUT_S = 1.0
_PAUSE_S = 0.0005


class Containment(ABC):
    """The tree of one keeper. The keeper, its worker and its agent each make their own object.

    Lists of members hold only live processes, parents before their children.
    """

    name: str

    def __init__(self, keeper: Process, mark: str) -> None:
        """`mark` is the NAME=value that the members inherit in their environment."""
        self._keeper = keeper

    @staticmethod  # noqa: B027 (a kind may need nothing)
    def set_up_process() -> None:
        """Every agent, keeper and worker calls this before it starts another process."""

    def add_main(self, process: Process) -> None:  # noqa: B027 (a kind may need nothing)
        """The keeper has started this command or worker, in a process group of its own."""

    @abstractmethod
    def members(self) -> Iterable[ProcessEntry]:
        """For the keeper."""

    @abstractmethod
    def is_empty(self) -> bool:
        """For the keeper, once it has reaped all its children. True is the proof of death."""

    @abstractmethod
    def spare_members(self) -> None:
        """For the worker, after its initializer: what runs now is no leftover of any call."""

    @abstractmethod
    def count_leftovers(self) -> int:
        """For the worker, after each call."""

    def snapshot(self) -> list[ProcessEntry]:
        """For the agent, while the keeper lives: the members, to be shown."""
        return list(self.members())

    @abstractmethod
    def orphans(self, recorded: list[Process], spared: set[int]) -> list[ProcessEntry]:
        """For the agent, in place of a keeper that failed: the members, and the keeper if it lives.

        `recorded` is from the keeper's record. `spared` are the agent's other children.
        """

    @abstractmethod
    def has_orphans(self, recorded: list[Process], spared: set[int]) -> bool:
        """For the agent, once the keeper is dead and reaped. False is the proof of death."""

    @staticmethod
    def is_outside(pid: int) -> bool:
        """For the agent: whether the process is provably in none of its trees, mark or no mark."""
        return False


class Subreaper(Containment):
    """Orphans become the children of the nearest of our processes, so none can leave the tree."""

    name = "subreaper"
    _spared: Collection[int] = ()

    @staticmethod
    def set_up_process() -> None:
        import ctypes

        arguments = map(ctypes.c_ulong, (1, 0, 0, 0))
        if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, *arguments):
            hint = "cannot become a subreaper; set SEXTON_CONTAINMENT=group"
            raise OSError(ctypes.get_errno(), hint)

    def members(self) -> Iterable[ProcessEntry]:
        return descendants(self._keeper.pid)

    def is_empty(self) -> bool:
        """A subreaper that has no child has no descendant."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WALL)
        except ChildProcessError:
            return True
        return False

    def spare_members(self) -> None:
        self._spared = table.children(os.getpid())

    def count_leftovers(self) -> int:
        if self.is_empty():
            return 0
        # A child that is already dead is no leftover, but may have passed children on to us.
        for _ in range(100):
            children = set(table.children(os.getpid()))
            self._spared = spared = children.intersection(self._spared)
            if children == spared:
                return 0
            if alive := len(list(descendants(os.getpid(), spared))):
                return alive
            for pid in children - spared:
                with suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG | _WALL)
        return 1  # one that keeps forking and exiting

    def orphans(self, recorded: list[Process], spared: set[int]) -> list[ProcessEntry]:
        # Orphans do not say whose they were. If two keepers die, each waits for the trees of both.
        found = list(descendants(os.getpid(), spared))
        if (keeper := find(self._keeper)) and not keeper.dead:
            found += [keeper, *self.members()]
        return found

    def has_orphans(self, recorded: list[Process], spared: set[int]) -> bool:
        # Only we reap our children, so for once this list is exact.
        return not spared.issuperset(table.children(os.getpid()))

    @staticmethod
    def is_outside(pid: int) -> bool:
        while pid > 1 and pid != os.getpid():
            if (entry := table.read(pid)) is None:
                return False  # a parent that dies during the walk proves nothing
            pid = entry.parent
        return pid != os.getpid()


class ProcessGroup(Containment):
    """A process is known by its group, its parent or its mark. One that sheds all three escapes.

    Each question reads the whole process table, which takes milliseconds.
    """

    name = "group"

    def __init__(self, keeper: Process, mark: str) -> None:
        super().__init__(keeper, mark)
        self._members = Marked(mark, [keeper.pid], keeper.start)
        self._orphans = Marked(mark, since=keeper.start)
        self._spared: set[Process] = set()

    def add_main(self, process: Process) -> None:
        self._members.group, self._members.known = process.pid, {process}

    def members(self) -> list[ProcessEntry]:
        return self._members()

    def is_empty(self) -> bool:
        return not self._members()

    def spare_members(self) -> None:
        self._spared = {entry.process for entry in self._members(enough=lambda _: False)}

    def count_leftovers(self) -> int:
        return self._count_unspared(self._members(enough=self._count_unspared))

    def _count_unspared(self, members: list[ProcessEntry]) -> int:
        others = [entry for entry in members if entry.process.pid != os.getpid()]
        spared: set[int] = set()
        for entry in others:
            if entry.process in self._spared or entry.parent in spared:
                spared.add(entry.process.pid)
        return len(others) - len(spared)

    def snapshot(self) -> list[ProcessEntry]:
        self._members.known = {entry.process for entry in descendants(self._keeper.pid)}
        return self._members()

    def orphans(self, recorded: list[Process], spared: set[int]) -> list[ProcessEntry]:
        self._orphans.known |= {self._keeper, *recorded}
        return self._orphans()

    def has_orphans(self, recorded: list[Process], spared: set[int]) -> bool:
        return bool(self.orphans(recorded, spared))


# The first is the default.
_AVAILABLE = (Subreaper, ProcessGroup) if sys.platform == "linux" else (ProcessGroup,)
KINDS: dict[str, type[Containment]] = {kind.name: kind for kind in _AVAILABLE}


def containment() -> type[Containment]:
    """The kind that this process's environment asks for."""
    name = os.environ.get("SEXTON_CONTAINMENT") or next(iter(KINDS))
    if name not in KINDS:
        raise ValueError(f"SEXTON_CONTAINMENT is {name!r}, but must be {' or '.join(KINDS)}")
    return KINDS[name]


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
            deadline = min(deadline, time.monotonic() + _SCAN_TIMEOUT_S)
            if time.monotonic() >= deadline:
                self._given_up.update(unread)
                break
            if unread:
                time.sleep(_PAUSE_S)
        if all(entry.group != self.group for entry in entries.values()):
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
