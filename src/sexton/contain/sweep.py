"""Ends a tree: SIGTERM and SIGCONT, SIGKILL after the grace period, and again until it is gone.

A sweep never blocks and proves nothing. Its owner calls `step` when it is due or a child has died,
and stops once it has its own proof that the tree is empty.
"""

import signal
from collections.abc import Callable

from sexton.contain.containment import Tree
from sexton.contain.process import Process, send

STUCK_AFTER_S = 2.0
_FIRST_GAP_S = 0.001
_MAX_GAP_S = 0.05
_MAX_STUCK_GAP_S = 5.0


Sent = Callable[[int, list[int]], None]


class Sweep:
    def __init__(self, tree: Tree, grace_s: float, now: float, sent: Sent | None = None) -> None:
        """`sent` learns of each signal that a process gets for the first time."""
        self._sent = sent
        self._killed: set[Process] = set()
        self._tree = tree
        self._kill_at = now + grace_s
        self._gap_s = _FIRST_GAP_S
        self.due = now
        self.met: set[Process] = set()  # all that were signalled
        self.stuck: list[Process] = []  # those that outlived SIGKILL

    def hurry(self, grace_s: float, now: float) -> None:
        """Shortens the grace period. It is never made longer."""
        if now + grace_s < self._kill_at:
            self._kill_at = now + grace_s
            self._gap_s = _FIRST_GAP_S
            self.due = now

    def step(self, now: float) -> None:
        if now < self._kill_at:
            self._ask()
            self.due = min(now + self._gap_s, self._kill_at)
        else:
            self._force(now)
            self.due = now + self._gap_s
        self._gap_s = min(self._gap_s * 2, _MAX_STUCK_GAP_S if self.stuck else _MAX_GAP_S)

    def _ask(self) -> None:
        """Asks each process once. What a process starts in order to clean up is left to work."""
        members = list(self._tree())
        cleaning = {entry.process.pid for entry in members if entry.process in self.met}
        asked = []
        for entry in members:
            if entry.process in self.met:
                continue
            if entry.parent in cleaning:
                cleaning.add(entry.process.pid)
            else:
                self.met.add(entry.process)
                send(entry.process, signal.SIGTERM, signal.SIGCONT)
                asked.append(entry.process.pid)
        self._tell(asked, signal.SIGTERM, signal.SIGCONT)

    def _tell(self, pids: list[int], *signals: int) -> None:
        for signum in signals if self._sent and pids else ():
            assert self._sent
            self._sent(int(signum), pids)

    def _force(self, now: float) -> None:
        survivors, killed = [], []
        for entry in self._tree():
            send(entry.process, signal.SIGKILL)
            if entry.process in self.met:
                survivors.append(entry.process)
            if entry.process not in self._killed:
                killed.append(entry.process.pid)
            self.met.add(entry.process)
            self._killed.add(entry.process)
        self._tell(killed, signal.SIGKILL)
        if now >= self._kill_at + STUCK_AFTER_S:
            self.stuck = survivors
