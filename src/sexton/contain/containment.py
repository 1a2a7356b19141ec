"""Which processes are a job's. Each way to tell is one subclass of `Containment`, in `KINDS`."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial

from sexton.contain import libc, namespaces, shortage
from sexton.contain.entry import HIDDEN
from sexton.contain.members import Marked, descendants
from sexton.contain.process import Process, ProcessEntry, find, table

MARK_PREFIX = "SEXTON_MARK_"
MARK_WIDTH = 12
_WALL = 0x40000000  # Linux: wait also for children that were cloned with another exit signal
_PEEK = os.WEXITED | os.WNOHANG | os.WNOWAIT | _WALL if sys.platform == "linux" else 0
_PASSES = 4


class Containment(ABC):
    """The tree of one keeper. The keeper, its worker and its agent each make their own object.

    Lists of members hold only live processes, parents before their children.
    """

    name: str
    can_adopt = True  # its keeper sees processes that another daemon has started

    def __init__(self, keeper: Process, mark: str) -> None:
        """`mark` is the NAME=value that the members inherit in their environment."""
        self._keeper = keeper

    @staticmethod  # noqa: B027 (a kind may need nothing)
    def set_up_process() -> None:
        """Every agent, fork server, keeper and worker calls this before it starts a process."""

    @staticmethod  # noqa: B027 (a kind may need nothing)
    def check_allowed() -> None:
        """Raises ValueError, naming the setting, if this machine forbids the kind."""

    @staticmethod
    def fork_keeper() -> int:
        """For the fork server. It acts as `os.fork`."""
        return os.fork()

    def outer_pids(self, pids: list[int]) -> list[int]:
        """For the keeper: of its members, the pids that everybody else knows them by."""
        return pids

    def to_record(self, members: Iterable[Process]) -> Iterable[Process]:
        """For the keeper: those that the next start must look for, if all of ours are killed."""
        return members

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

    def quick_look(self) -> Callable[[], object]:
        """For the worker: a function that is true only if there is no leftover, and is cheap."""
        return lambda: False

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
        try:
            libc.become_subreaper()
        except OSError as error:
            if shortage.is_shortage(error):
                raise
            hint = "cannot become a subreaper; set SEXTON_CONTAINMENT=group"
            raise OSError(error.errno, hint) from None

    def members(self) -> Iterable[ProcessEntry]:
        return descendants(self._keeper.pid)

    def is_empty(self) -> bool:
        """A subreaper that has no child has no descendant."""
        try:
            os.waitid(os.P_ALL, 0, _PEEK)
        except ChildProcessError:
            return True
        return False

    def quick_look(self) -> Callable[[], object]:
        """The C function returns -1 if there is no child, and saves the cost of an exception."""
        import ctypes

        return partial(ctypes.PyDLL(None).waitid, os.P_ALL, 0, None, _PEEK)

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


class PidNamespace(Subreaper):
    """Each keeper is the first process of a PID namespace, so its tree cannot outlive it."""

    name = "namespace"
    can_adopt = False
    check_allowed = staticmethod(namespaces.check_allowed)
    fork_keeper = staticmethod(namespaces.fork)

    def __init__(self, keeper: Process, mark: str) -> None:
        super().__init__(keeper, mark)
        self._outer: dict[int, int] = {}
        self._translated: set[Process] = set()

    def members(self) -> list[ProcessEntry]:
        """Their outer pids are looked up now, as they may be dead when they are reported."""
        found = list(super().members())
        if not self._translated.issuperset(processes := {entry.process for entry in found}):
            self._outer, self._translated = namespaces.outer_pids(), processes
        return found

    def outer_pids(self, pids: list[int]) -> list[int]:
        if not self._outer.keys() >= set(pids):
            self._outer |= namespaces.outer_pids()
        return [self._outer[pid] for pid in pids if pid in self._outer]

    def to_record(self, members: Iterable[Process]) -> Iterable[Process]:
        return ()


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
        below = descendants(self._keeper.pid) if table.may_hide() else ()
        return self._members() + [entry for entry in below if entry.process.start == HIDDEN]

    def is_empty(self) -> bool:
        return not self.members()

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
        # A scan that is under way has found none so far, and is for `has_orphans` to finish.
        return [] if self._orphans.may_have_missed else self._orphans.look()

    def has_orphans(self, recorded: list[Process], spared: set[int]) -> bool:
        """The agent's loop must go on, so a long scan is spread over several calls."""
        self._orphans.known |= {self._keeper, *recorded}
        for _ in range(_PASSES):
            members = self._orphans.look()
            if not self._orphans.may_have_missed:
                return bool(members)
        return True


# The first is the default.
_AVAILABLE = (Subreaper, PidNamespace, ProcessGroup) if sys.platform == "linux" else (ProcessGroup,)
KINDS: dict[str, type[Containment]] = {kind.name: kind for kind in _AVAILABLE}


def containment(name: str | None = None) -> type[Containment]:
    """The kind of that name, or else the one that this process's environment asks for."""
    what = "containment" if name is not None else "SEXTON_CONTAINMENT"
    name = (os.environ.get(what) or next(iter(KINDS))) if name is None else name
    if not isinstance(name, str) or name not in KINDS:
        raise ValueError(f"{what} is {name!r}, but must be {' or '.join(KINDS)}")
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
