"""The keeper: parent of one worker, or of one command after another, and of all that they start.

It reports `ended` only when the whole tree is dead. As a subreaper it has proof of that: `wait`
fails with ECHILD. When the agent's end of its channel closes, it kills the tree and exits.

From the agent                          To the agent
  run BASE *Launch                        hello PID START
  stop TICKET GRACE                       sweeping TICKET     the main process left others behind
  signal TICKET SIGNAL                    sent TICKET SIGNAL PIDS
  hint TICKET SIGNAL                                          a signal that is no event
  measure ATTEMPT LIMIT                   measured ATTEMPT BYTES
  fence DEADLINE                          stuck TICKET PIDS
                                          caught STOPS        it was signalled from outside
                                          ended *Ended

At the deadline it acts as if the agent had died, which holds even if the agent is frozen.

BASE, unless None, is the environment of this and later commands. A worker's ticket is 0.
"""

import math
import os
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from sexton.contain import rundir, scratch
from sexton.contain.channel import Channel, ClaimPipe, Frame
from sexton.contain.command import Launch, Output, Stored, spawn
from sexton.contain.containment import Marked, Tree, become_subreaper, descendants, marks, set_mark
from sexton.contain.process import Process, identify, send, table
from sexton.contain.sweep import Sweep

WORKER = 0
MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
# Stopping a job is the agent's decision. Engines send these to every process that they can find.
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_WITHSTOOD = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2)


class KeeperConfig(NamedTuple):
    """Where a keeper is, and how it contains."""

    instance: str
    blobs: str
    mark: str
    subreaper: bool

    @property
    def scratch(self) -> str:
        return f"{self.instance}/scratch-{self.mark}"

    @property
    def marking(self) -> str:
        return f"{rundir.mark_name(self.instance)}={self.mark}"


class Ended(NamedTuple):
    ticket: int
    returncode: int  # as in subprocess
    leftovers: int
    wall_s: float
    error: str  # what the keeper could not do for the job
    stdout: Stored = b""
    stderr: Stored = b""
    cpu_s: float = 0.0
    peak_bytes: int = 0  # of the largest process


class _MainProcess:
    """The main process, from its start until its tree is empty."""

    def __init__(
        self, ticket: int, process: Process, grace_s: float, outputs: list[Output]
    ) -> None:
        self.ticket = ticket
        self.process = process
        self.grace_s = grace_s
        self.outputs = outputs
        self.began = time.monotonic()
        self.returncode: int | None = None
        self.sweep: Sweep | None = None
        self.left_others = False
        self.cpu_s = 0.0
        self.peak_bytes = 0
        self.stuck: list[Process] = []


class Keeper:
    def __init__(
        self, post: KeeperConfig, control: int, tickets: int, *, foreground: bool = False
    ) -> None:
        """In the `foreground` it is the user's own process, which a signal may stop."""
        self._foreground = foreground
        self.interrupted = False
        if not foreground:
            os.setsid()
        set_mark(rundir.mark_name(post.instance), post.mark)
        self._post = post
        self._process = identify(os.getpid())
        self._marked: Marked | None = None
        self._tree: Tree
        if post.subreaper:
            become_subreaper()
            self._tree = lambda: descendants(self._process.pid)
        else:
            self._marked = Marked(post.marking, [self._process.pid], self._process.start)
            self._tree = self._marked
        path = rundir.record_path(post.instance, post.mark)
        self._record = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._note()
        scratch.renew(post.scratch)
        self._channel = Channel(control)
        self._tickets = ClaimPipe(tickets)
        self._poll = select.poll()
        self._pending: deque[Frame] = deque()
        self._base: dict[bytes, bytes] = {}
        self._tenant: _MainProcess | None = None
        self._orphaned = False
        self._deadline = math.inf
        self._channel.send("hello", *self._process)

    def fork_worker(self, work: Callable[[], None], grace_s: float) -> None:
        """`work` runs in the child, and must not return."""
        pid = os.fork()
        if pid == 0:
            os.close(self._channel.fd)
            os.close(self._record)
            if self._foreground:
                os.setsid()
            else:
                os.setpgid(0, 0)
            work()
        with suppress(OSError):  # on both sides, so that it holds whichever runs first
            if not self._foreground:
                os.setpgid(pid, pid)
        self._admit(_MainProcess(WORKER, identify(pid), grace_s, []))

    def serve(self) -> None:
        wakeup, wakeup_end = self._wakeup = os.pipe()
        os.set_blocking(wakeup_end, False)
        signal.set_wakeup_fd(wakeup_end, warn_on_full_buffer=False)
        # Handlers, not SIG_IGN, which commands would inherit.
        for signum in (signal.SIGCHLD, *_WITHSTOOD):
            signal.signal(signum, lambda *_: None)
        self._poll.register(wakeup, select.POLLIN)
        self._poll.register(self._channel.fd, select.POLLIN)
        child_died = True  # a worker may have, before the handler was set
        while True:
            if self._deadline != math.inf and time.monotonic() >= self._deadline:
                self._orphan()
            if self._tenant:
                self._watch(self._tenant, child_died)
            while self._pending and not self._tenant and not self._orphaned:
                self._begin(self._pending.popleft())
            if self._orphaned and (not self._tenant or self._tenant.stuck):
                scratch.remove(self._post.scratch)
                return  # what is stuck is in the record, for the next start
            child_died = False
            for fd, _ in self._poll.poll(self._timeout_ms()):
                if fd == wakeup:
                    signals = set(os.read(wakeup, 4096))
                    child_died = signal.SIGCHLD in signals
                    if not signals.isdisjoint(_ENDING):
                        self._on_signal(is_ctrl_c=signal.SIGINT in signals)
                elif fd == self._channel.fd:
                    self._listen()
                elif self._tenant:
                    self._pump(self._tenant, fd)

    def _on_signal(self, is_ctrl_c: bool) -> None:
        self._channel.send("caught", self._foreground)
        if self._foreground and self._tenant:
            self._stop(0 if is_ctrl_c and self.interrupted else self._tenant.grace_s)
            self.interrupted = True

    def close(self) -> None:
        signal.set_wakeup_fd(-1)
        for signum in (signal.SIGCHLD, *_WITHSTOOD):
            signal.signal(signum, signal.SIG_DFL)
        for fd in (*self._wakeup, self._record, self._channel.fd, self._tickets.fd):
            os.close(fd)

    def _timeout_ms(self) -> float | None:
        sweep = self._tenant and self._tenant.sweep
        due = min(sweep.due, self._deadline) if sweep else self._deadline
        return None if due == math.inf else min(max(0, due - time.monotonic()), 86400) * 1000

    def _orphan(self) -> None:
        self._deadline = math.inf
        if not self._orphaned:
            self._orphaned = True
            self._poll.unregister(self._channel.fd)
            self._stop(0)

    def _listen(self) -> None:
        frames = self._channel.receive()
        if frames is None:
            self._orphan()
        for frame in frames or ():
            kind, tenant = frame[0], self._tenant
            if kind == "run":
                self._pending.append(frame)
            elif kind == "fence":
                self._deadline = frame[1]
            elif kind == "measure":
                self._channel.send("measured", frame[1], self._measure(frame[2]))
            elif tenant is None or tenant.ticket != frame[1]:
                continue
            elif kind == "stop":
                self._stop(frame[2])
            elif tenant.returncode is None:
                send(tenant.process, frame[2])
                if kind == "signal":
                    self._sent(frame[2], [tenant.process.pid])

    def _measure(self, limit: int) -> int:
        """Pages that processes share are sorted out only if that may save the job."""
        sizes = {}
        for entry in self._tree():
            size = table.resident_bytes(entry.process.pid)
            # Between `vfork` and `exec`, a child shows all of its parent's memory as its own.
            if entry.parent not in sizes or size != table.resident_bytes(entry.parent):
                sizes[entry.process.pid] = size
        total = sum(sizes.values())
        for _ in range(2):  # a sharer that exits during one pass inflates the shares of the rest
            if 0 < limit < total and len(sizes) > 1:
                total = sum(map(table.own_bytes, sizes))
        return total

    def _sent(self, signum: int, pids: list[int]) -> None:
        if self._tenant:
            self._channel.send("sent", self._tenant.ticket, signum, pids)

    def _begin(self, frame: Frame) -> None:
        if frame[1] is not None:
            self._base = frame[1] | marks()
        launch = Launch(*frame[2:])
        if not self._tickets.claim(launch.ticket):
            return
        streams = ("stdout", "stderr") if launch.capture else ()
        outputs = [
            Output(self._post.blobs, f"{launch.ticket}.{stream}", launch.live) for stream in streams
        ]
        before = table.clock()
        try:
            pid = spawn(launch, self._base | launch.env, outputs, self._post.blobs)
        except OSError as error:
            for output in outputs:
                output.finish()
            stop_mode = "enter the directory" if error.filename == launch.cwd else "run"
            name = os.fsdecode(error.filename or launch.argv[0])
            returncode = 127 if isinstance(error, FileNotFoundError) else 126
            cause = f"cannot {stop_mode} {name!r}: {error.strerror}"
            self._channel.send("ended", *Ended(launch.ticket, returncode, 0, 0, cause))
            return
        for output in outputs:
            self._poll.register(output.fd, select.POLLIN)
        self._admit(_MainProcess(launch.ticket, identify(pid, before), launch.grace_s, outputs))

    def _admit(self, tenant: _MainProcess) -> None:
        self._tenant = tenant
        if self._marked:
            self._marked.group = tenant.process.pid
            self._marked.known = {tenant.process}
        self._note(tenant.process)

    def _note(self, *processes: Process) -> None:
        with suppress(OSError):  # a full disk must not cost a running job its keeper
            rundir.write_record(self._record, [self._process, *processes])

    def _pump(self, tenant: _MainProcess, fd: int) -> None:
        for output in tenant.outputs:
            if output.fd == fd:
                output.pump()
                if output.error and not tenant.sweep:
                    self._stop(tenant.grace_s)

    def _stop(self, grace_s: float) -> None:
        if self._tenant and self._tenant.sweep:
            self._tenant.sweep.hurry(grace_s, time.monotonic())
        elif self._tenant:
            self._tenant.sweep = Sweep(self._tree, grace_s, time.monotonic(), self._sent)

    def _watch(self, tenant: _MainProcess, child_died: bool) -> None:
        now = time.monotonic()
        if not child_died and not (tenant.sweep and tenant.sweep.due <= now):
            return
        childless = self._reap(tenant)
        if childless and not (self._marked and self._marked()):
            self._finish(tenant)
            return
        if tenant.returncode is not None and not tenant.sweep:
            tenant.left_others = True
            self._channel.send("sweeping", tenant.ticket)
            tenant.sweep = Sweep(self._tree, tenant.grace_s, now, self._sent)
        if tenant.sweep:
            tenant.sweep.step(now)
            if tenant.sweep.stuck and tenant.sweep.stuck != tenant.stuck:
                tenant.stuck = tenant.sweep.stuck
                self._note(*tenant.stuck)
                self._channel.send("stuck", tenant.ticket, [pid for pid, _ in tenant.stuck])

    def _reap(self, tenant: _MainProcess) -> bool:
        """Returns True if no child is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if pid == 0:
                return False
            tenant.cpu_s += usage.ru_utime + usage.ru_stime
            tenant.peak_bytes = max(tenant.peak_bytes, usage.ru_maxrss * MAXRSS_BYTES)
            if pid == tenant.process.pid and tenant.returncode is None:
                tenant.returncode = os.waitstatus_to_exitcode(status)

    def _finish(self, tenant: _MainProcess) -> None:
        assert tenant.returncode is not None
        self._tenant = None
        for output in tenant.outputs:
            self._poll.unregister(output.fd)
        streams = [output.finish(keep=self._orphaned) for output in tenant.outputs]
        errors = [output.error for output in tenant.outputs if output.error]
        cause = f"cannot keep its output in {self._post.blobs}: {errors[0]}" if errors else ""
        (scratch.remove if tenant.ticket == WORKER else scratch.renew)(self._post.scratch)
        leftovers = len(tenant.sweep.met) if tenant.sweep and tenant.left_others else 0
        wall_s = time.monotonic() - tenant.began
        stdout, stderr = streams or (b"", b"")
        usage = (tenant.cpu_s, tenant.peak_bytes)
        if not self._orphaned:  # or an agent that wakes would take the kill for the job's own end
            ended = (tenant.ticket, tenant.returncode, leftovers, wall_s, cause, stdout, stderr)
            self._channel.send("ended", *ended, *usage)
