"""Sweeps the tree of a keeper that was killed."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from sexton.agent.forkservers import ForkServers
from sexton.contain import rundir
from sexton.contain.containment import Marked, descendants
from sexton.contain.keeper import KeeperConfig
from sexton.contain.process import Process, ProcessEntry, is_alive, table
from sexton.contain.sweep import Sent, Sweep
from sexton.wire.loop import Callback, Loop, Timer


class OrphanSweep:
    def __init__(
        self,
        loop: Loop,
        family: ForkServers,
        post: KeeperConfig,
        keeper: Process,
        sent: Sent,
        stuck: Callable[[list[int]], None],
        empty: Callback,
    ) -> None:
        self._family = family
        self._keeper = keeper
        self._record = rundir.record_path(post.instance, post.mark)
        self._marked = None
        if not post.subreaper:
            self._marked = Marked(post.marking, since=keeper.start)
            self._marked.known = {keeper, *rundir.read_record(self._record)}
        self._on_stuck = stuck
        self._on_empty = empty
        self._stuck: list[Process] = []
        self._sweep = Sweep(self._members, 0, time.monotonic(), sent)
        self._timer = Timer(loop)
        self._timer.set(0, self._step)
        family.on_death[self._step] = None

    def _members(self) -> list[ProcessEntry]:
        if self._marked:
            return self._marked()
        # Orphans do not say whose they were. If two keepers die, each waits for the trees of both.
        members = list(descendants(os.getpid(), self._family.spared()))
        keeper = table.read(self._keeper.pid)
        if keeper and keeper.process == self._keeper and not keeper.dead:
            members += [keeper, *descendants(self._keeper.pid)]
        return members

    def _is_empty(self) -> bool:
        # A keeper's channel closes before its children have passed to us; its death comes after.
        if is_alive(self._keeper):
            return False
        self._family.reap()
        if self._marked:
            return not self._marked()
        # Only we reap our children, so for once this list is exact.
        return self._family.spared().issuperset(table.children(os.getpid()))

    def _step(self) -> None:
        if self._is_empty():
            self._timer.clear()
            del self._family.on_death[self._step]
            self._on_empty()
            return
        self._sweep.step(time.monotonic())
        self._timer.set(self._sweep.due - time.monotonic(), self._step)
        if self._sweep.stuck and self._sweep.stuck != self._stuck:
            self._stuck = self._sweep.stuck
            with suppress(OSError), open(self._record, "wb") as record:
                rundir.write_record(record.fileno(), [self._keeper, *self._stuck])
            self._on_stuck([process.pid for process in self._stuck])
