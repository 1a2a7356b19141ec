"""Ends a tree: SIGTERM and SIGCONT, SIGKILL after the grace period, and again until it is gone.

A sweep never blocks and proves nothing. Its owner calls `step` when it is due or a child has died,
and stops once it has its own proof that the tree is empty.
"""

import signal
import time
from collections.abc import Callable, Collection, Iterable

from sexton.contain.process import Process, ProcessEntry, send, table

STUCK_AFTER_S = 2.0
_FIRST_GAP_S = 0.001
_MAX_GAP_S = 0.05
_MAX_STUCK_GAP_S = 5.0

# On SIGTERM these kill their ranks within a second. Left alone, they end when their ranks have.
MPI_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "orted", "prterun", "prted", "hydra_pmi_proxy")

Members = Callable[[], Iterable[ProcessEntry]]
OnSent = Callable[[int, list[int]], None]  # takes the signal and the pids


class Sweep:
    def __init__(
        self,
        members: Members,
        grace_s: float,
        on_sent: OnSent | None = None,
        launchers: Collection[str] = (),
    ) -> None:
        """`on_sent` learns of each signal that a process gets for the first time.

        A process with children and a name among `launchers` gets no SIGTERM, but they do.
        """
        self._launchers = launchers
        self.spared: set[Process] = set()
        self._members = members
        self._on_sent = on_sent
        self._killed: set[Process] = set()
        self._gap_s = _FIRST_GAP_S
        self.due = time.monotonic()
        self._kill_at = self.due + grace_s
        self.signalled: set[Process] = set()
        self.stuck: list[Process] = []  # those that outlived SIGKILL

    def shorten_grace(self, grace_s: float) -> None:
        if (now := time.monotonic()) + grace_s < self._kill_at:
            self._kill_at, self._gap_s, self.due = now + grace_s, _FIRST_GAP_S, now

    def step(self) -> bool:
        """Returns True if processes are stuck, and not the same ones as before."""
        now, was_stuck = time.monotonic(), self.stuck
        if now < self._kill_at:
            self._terminate()
            self.due = min(now + self._gap_s, self._kill_at)
        else:
            self._kill(now)
            self.due = now + self._gap_s
        self._gap_s = min(self._gap_s * 2, _MAX_STUCK_GAP_S if self.stuck else _MAX_GAP_S)
        return bool(self.stuck) and self.stuck != was_stuck

    def _terminate(self) -> None:
        """Signals each process once. What a process starts in order to clean up is left to work."""
        members = list(self._members())
        cleaning = {entry.process.pid for entry in members if entry.process in self.signalled}
        parents, pids = {entry.parent for entry in members}, []
        for entry in members:
            if self._is_spared(entry.process, parents):
                continue
            if entry.parent in cleaning:
                cleaning.add(entry.process.pid)
            elif entry.process not in self.signalled:
                self.signalled.add(entry.process)
                send(entry.process, signal.SIGTERM, signal.SIGCONT)
                pids.append(entry.process.pid)
        self._report(signal.SIGTERM, pids)
        self._report(signal.SIGCONT, pids)

    def _is_spared(self, process: Process, parents: set[int]) -> bool:
        is_new = process not in self.signalled and process not in self.spared
        may_launch = is_new and self._launchers and process.pid in parents
        if may_launch and table.name(process.pid).partition(".")[0] in self._launchers:
            self.spared.add(process)
            send(process, signal.SIGCONT)
        return process in self.spared

    def _kill(self, now: float) -> None:
        survivors, pids = [], []
        for entry in self._members():
            send(entry.process, signal.SIGKILL)
            if entry.process in self.signalled:
                survivors.append(entry.process)
            if entry.process not in self._killed:
                pids.append(entry.process.pid)
            self.signalled.add(entry.process)
            self._killed.add(entry.process)
        self._report(signal.SIGKILL, pids)
        if now >= self._kill_at + STUCK_AFTER_S:
            self.stuck = survivors

    def _report(self, signum: int, pids: list[int]) -> None:
        if self._on_sent and pids:
            self._on_sent(int(signum), pids)
