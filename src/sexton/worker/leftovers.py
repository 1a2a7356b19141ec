"""Finds the processes that a call left behind. Those of the initializer are the worker's own."""

import os
from contextlib import suppress

from sexton.contain.containment import Marked, become_subreaper, descendants
from sexton.contain.keeper import KeeperConfig
from sexton.contain.process import ProcessEntry, identify, table

_WALL = 0x40000000  # Linux: also children that were cloned with another exit signal


class BySubreaper:
    """The worker adopts its own orphans, so if it has no child, it has no descendant."""

    def __init__(self) -> None:
        become_subreaper()
        self._own: set[int] = set()

    def adopt(self) -> None:
        self._own = set(table.children(os.getpid()))

    def count(self) -> int:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _WALL)
        except ChildProcessError:
            return 0
        # A child that is already dead is no leftover, but may have passed children on to us.
        for _ in range(100):
            children = set(table.children(os.getpid()))
            self._own &= children
            if children == self._own:
                return 0
            if alive := len(list(descendants(os.getpid(), self._own))):
                return alive
            for pid in children - self._own:
                with suppress(ChildProcessError):
                    os.waitpid(pid, os.WNOHANG | _WALL)
        return 1  # one that keeps forking and exiting


class ByMark:
    """Reads the whole process table after each call, which takes milliseconds."""

    def __init__(self, post: KeeperConfig) -> None:
        self._worker = identify(os.getpid())
        self._tree = Marked(post.marking, [os.getppid()], self._worker.start)
        self._tree.known = {self._worker}
        self._own = {self._worker}

    def adopt(self) -> None:
        self._own = {entry.process for entry in self._tree(enough=lambda _: False)}

    def count(self) -> int:
        return self._strays(self._tree(enough=self._strays))

    def _strays(self, members: list[ProcessEntry]) -> int:
        helpers: set[int] = set()
        strays = 0
        for entry in members:
            if entry.process == self._worker:
                continue
            if entry.process in self._own or entry.parent in helpers:
                helpers.add(entry.process.pid)
            else:
                strays += 1
        return strays
