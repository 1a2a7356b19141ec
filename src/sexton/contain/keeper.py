"""The keeper: parent of one worker, or of one command after another, and of all that they start.

It sends `TreeEnded` only when its containment has proven the whole tree dead. When the agent's end
of its channel closes, it kills the tree and exits.
"""

import math
import os
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from sexton.contain import limits, messages, namespaces, rundir, scratch, shortage, startup
from sexton.contain.channel import Channel, ClaimPipe
from sexton.contain.clock import boot_time
from sexton.contain.command import CommandOutput, CommandSetup, start_command
from sexton.contain.containment import Containment, marks, set_mark
from sexton.contain.members import Marked
from sexton.contain.output_files import OutputFileError
from sexton.contain.process import Process, ProcessEntry, identify, table
from sexton.contain.sweep import MPI_LAUNCHERS, Sweep

MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
# Stopping a job is the agent's decision. Engines send these to every process that they can find.
_ENDING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_HANDLED = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD)
SPARE_DESCRIPTORS = 2  # to signal a process takes its handle and a file in /proc
_ROOM = 8  # the descriptors without which it does not start
# A timer stands still while the machine is suspended, so the fence is looked at this often.
_FENCE_CHECK_S = 0.5


class KeeperConfig(NamedTuple):
    run_dir: str
    blobs: str
    mark: str
    containment: type[Containment]

    @property
    def scratch(self) -> str:
        return f"{self.run_dir}/scratch-{self.mark}"

    @property
    def record(self) -> str:
        return rundir.record_path(self.run_dir, self.mark)

    @property
    def marking(self) -> str:
        """What its processes have in their environment."""
        return f"{rundir.mark_name(self.run_dir)}={self.mark}"

    def tree_of(self, keeper: Process) -> Containment:
        return self.containment(keeper, self.marking)


# Takes the keeper's config, the claim pipe and the worker's channel. It does not return.
WorkerMain = Callable[[KeeperConfig, int, int], None]


class _MainProcess:
    """A command or a worker, from its start until its tree is empty."""

    def __init__(
        self, attempt: int, process: Process, grace_s: float, outputs: list[CommandOutput]
    ) -> None:
        self.attempt = attempt
        self.process = process
        self.grace_s = grace_s
        self.outputs = outputs
        self.began = time.monotonic()
        self.returncode: int | None = None
        self.sweep: Sweep | None = None
        self.left_others = self.is_stuck = False
        self.cpu_s = 0.0
        self.peak_bytes = 0
        self.adopted: Marked | None = None  # members that are no descendants

    def is_launcher(self, pid: int) -> bool:
        return self.sweep is not None and any(pid == each.pid for each in self.sweep.spared)


class Keeper:
    def __init__(self, config: KeeperConfig, fds: list[int], *, foreground: bool = False) -> None:
        """`fds` are its channel, the claim pipe and, if it is to have one, its worker's channel.

        In the `foreground` it is the user's own process, which a signal may stop.
        """
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for fd in fds:
            os.set_inheritable(fd, False)
        if not foreground:
            os.setsid()
        set_mark(rundir.mark_name(config.run_dir), config.mark)
        config.containment.set_up_process()
        self._config = config
        self._foreground = foreground
        self.interrupted = False
        own = identify(os.getpid())
        self._process = Process(namespaces.own_outer_pid(), own.start)
        self._tree = config.tree_of(own)
        self._wakeup = startup.signal_pipe()
        shortage.check_room(_ROOM)
        scratch.renew(config.scratch)
        self._write_record()
        self._channel, self._claims, self._worker_fds = Channel(fds[0]), ClaimPipe(fds[1]), fds[2:]
        self._poll = select.poll()
        self._pending: deque[messages.RunCommand] = deque()
        self._setup = CommandSetup({}, None, [])
        self._main: _MainProcess | None = None
        self._orphaned = False
        self._fence = math.inf
        self._send(messages.KeeperHello(*self._process))

    def fork_worker(self, work: WorkerMain, grace_s: float) -> None:
        (worker_channel,) = self._worker_fds
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            for fd in (self._channel.fd, *self._wakeup):
                os.close(fd)
            if self._foreground:
                os.setsid()
            else:
                os.setpgid(0, 0)
            work(self._config, self._claims.fd, worker_channel)
        with suppress(OSError):  # on both sides, so that it holds whichever runs first
            if not self._foreground:
                os.setpgid(pid, pid)
        shortage.start_waiting(SPARE_DESCRIPTORS)
        self._set_main(_MainProcess(messages.WORKER, identify(pid), grace_s, []))
        os.close(worker_channel)

    def serve(self) -> bool:
        """Returns False if it leaves processes that are stuck."""
        shortage.start_waiting(SPARE_DESCRIPTORS)
        wakeup, _ = self._wakeup
        for signum in _HANDLED:
            signal.signal(signum, lambda *_: None)  # not SIG_IGN, which commands would inherit
        self._poll.register(wakeup, select.POLLIN)
        self._poll.register(self._channel.fd, select.POLLIN)
        child_died = True  # a worker may have, before the handler was set
        while True:
            if self._fence != math.inf and boot_time() >= self._fence:
                self._on_agent_gone()
            if self._main:
                self._check(self._main, child_died)
            while self._pending and not self._main and not self._orphaned:
                self._start(self._pending.popleft())
            if self._orphaned and (not self._main or self._main.is_stuck):
                scratch.remove(self._config.scratch)
                return not self._main  # what is stuck is in the record, for the next start
            child_died = False
            for fd, _ in shortage.retry(self._poll.poll, self._timeout_ms()):
                if fd == wakeup:
                    signals = set(os.read(wakeup, 4096))
                    child_died = signal.SIGCHLD in signals
                    if not signals.isdisjoint(_ENDING):
                        self._on_signal(is_ctrl_c=signal.SIGINT in signals)
                elif fd == self._channel.fd:
                    self._receive()
                elif self._main:
                    self._pump(self._main, fd)

    def close(self) -> None:
        shortage.stop_waiting()
        signal.set_wakeup_fd(-1)
        for signum in _HANDLED:
            signal.signal(signum, signal.SIG_DFL)
        for fd in (*self._wakeup, self._channel.fd, self._claims.fd):
            os.close(fd)

    def _send(self, message: NamedTuple) -> None:
        self._channel.send(messages.encode(message))

    def _timeout_ms(self) -> float | None:
        sweep = self._main and self._main.sweep
        left_s = sweep.due - time.monotonic() if sweep else math.inf
        if self._fence != math.inf:
            left_s = min(left_s, self._fence - boot_time(), _FENCE_CHECK_S)
        return None if left_s == math.inf else min(max(0, left_s), 86400) * 1000

    def _on_signal(self, is_ctrl_c: bool) -> None:
        self._send(messages.SignalCaught(stops_worker=self._foreground))
        if self._foreground and self._main:
            self._stop(0 if is_ctrl_c and self.interrupted else self._main.grace_s)
            self.interrupted = True

    def _on_agent_gone(self) -> None:
        self._fence = math.inf
        if not self._orphaned:
            self._orphaned = True
            self._poll.unregister(self._channel.fd)
            self._stop(0)

    def _receive(self) -> None:
        frames, main = self._channel.receive(), self._main
        if frames is None:
            self._on_agent_gone()
        for frame in frames or ():
            match message := messages.decode(frame, messages.TO_KEEPER):
                case messages.RunCommand():
                    self._pending.append(message)
                case messages.SetFence(deadline, is_boot_time):
                    self._fence = deadline + (0 if is_boot_time else boot_time() - time.monotonic())
                case messages.MeasureMemory(attempt, limit):
                    self._send(messages.MemoryMeasured(attempt, self._measure(limit)))
                case messages.Adopt(attempt, pid, start):
                    self._send(messages.AdoptionAnswered(self._adopt(attempt, Process(pid, start))))
                case messages.StopTree(attempt, grace_s) if main and main.attempt == attempt:
                    self._stop(grace_s, (*MPI_LAUNCHERS, "srun") if main.adopted else MPI_LAUNCHERS)
                case messages.SignalMain(attempt, signum) if main and main.attempt == attempt:
                    if main.returncode is None:
                        pids = self._tree.outer_pids([main.process.pid])
                        with suppress(PermissionError):
                            os.kill(main.process.pid, signum)  # our child, and not yet reaped
                        if not isinstance(message, messages.SignalMainUnreported):
                            self._send(messages.SignalSent(attempt, signum, pids))

    def _adopt(self, attempt: int, process: Process) -> bool:
        main = self._main
        if main is None or main.attempt != attempt or main.sweep:
            return False
        main.adopted = main.adopted or Marked(self._config.marking, [os.getpid()])
        main.adopted.known.add(process)
        return True

    def _members(self) -> Iterable[ProcessEntry]:
        if not (self._main and self._main.adopted):
            return self._tree.members()
        return dict.fromkeys([*self._tree.members(), *self._main.adopted()])

    def _measure(self, limit: int) -> int:
        """Shared pages are slow to apportion, so that is done only if it may save the job."""
        sizes = {}
        for entry in self._members():
            size = table.resident_bytes(entry.process.pid)
            # Between `vfork` and `exec`, a child shows all of its parent's memory as its own.
            if entry.parent not in sizes or size != table.resident_bytes(entry.parent):
                sizes[entry.process.pid] = size
        total = sum(sizes.values())
        for _ in range(2):  # a sharer that exits during one pass inflates the shares of the rest
            if 0 < limit < total and len(sizes) > 1:
                total = sum(map(table.own_bytes, sizes))
        return total

    def _on_sent(self, signum: int, pids: list[int]) -> None:
        if self._main:
            pids = self._tree.outer_pids(pids)
            self._send(messages.SignalSent(self._main.attempt, signum, pids))

    def _start(self, command: messages.RunCommand) -> None:
        attempt, blobs = command.attempt, self._config.blobs
        if command.base_env is not None:
            env = command.base_env | marks()
            self._setup = CommandSetup(env, command.umask, limits.changes(command.limits))
        if not self._claims.claim(attempt):
            return
        streams = ("stdout", "stderr") if command.capture else ()
        outputs: list[CommandOutput] = []
        scratch.renew(self._config.scratch)  # a cleaner may have removed it since the last job
        try:
            shortage.renew_spares()
            for stream in streams:
                outputs.append(CommandOutput(blobs, f"{attempt}.{stream}", command.live))
            before = table.clock()
            pid = start_command(command, self._setup, outputs, blobs)
        except (OSError, OutputFileError) as error:
            for output in outputs:
                output.finish()
            self._on_not_started(command, error)
            return
        for output in outputs:
            self._poll.register(output.fd, select.POLLIN)
        self._set_main(_MainProcess(attempt, identify(pid, before), command.grace_s, outputs))

    def _on_not_started(
        self, command: messages.RunCommand, error: OSError | OutputFileError
    ) -> None:
        """The statuses are a shell's."""
        if isinstance(error, OutputFileError):
            returncode, cause = 1, f"{error}: {error.__cause__.strerror}"
        elif shortage.is_shortage(error):  # it ends, which also frees a process
            self._send(messages.not_started(error))
            self._on_agent_gone()
            return
        else:
            action = "enter the directory" if error.filename == command.cwd else "run"
            name = os.fsdecode(error.filename or command.argv[0])
            returncode = 127 if isinstance(error, FileNotFoundError) else 126
            cause = f"cannot {action} {name!r}: {error.strerror}"
        self._send(messages.TreeEnded(command.attempt, returncode, 0, 0, cause))

    def _set_main(self, main: _MainProcess) -> None:
        self._main = main
        self._tree.add_main(main.process)
        self._write_record(main.process)

    def _write_record(self, *processes: Process) -> None:
        rundir.write_record(self._config.record, [self._process, *self._tree.to_record(processes)])

    def _pump(self, main: _MainProcess, fd: int) -> None:
        for output in main.outputs:
            if output.fd == fd:
                output.pump()
                if output.error and not main.sweep:
                    self._stop(main.grace_s)

    def _stop(self, grace_s: float, launchers: tuple[str, ...] = ()) -> None:
        if self._main and self._main.sweep:
            self._main.sweep.shorten_grace(grace_s)
        elif self._main:
            self._main.sweep = Sweep(self._members, grace_s, self._on_sent, launchers)

    def _check(self, main: _MainProcess, child_died: bool) -> None:
        if not child_died and not (main.sweep and main.sweep.due <= time.monotonic()):
            return
        if self._reap(main) and self._tree.is_empty() and not (main.adopted and main.adopted()):
            self._finish(main)
            return
        if main.returncode is not None and not main.sweep:
            main.left_others = True
            self._send(messages.SweepingLeftovers(main.attempt))
            self._stop(main.grace_s)
        if main.sweep and main.sweep.step():
            main.is_stuck, stuck = True, main.sweep.stuck
            self._write_record(*stuck)
            pids = self._tree.outer_pids([pid for pid, _ in stuck])
            self._send(messages.TreeStuck(main.attempt, pids))

    def _reap(self, main: _MainProcess) -> bool:
        """Returns True if no child is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return True
            if pid == 0:
                return False
            main.cpu_s += usage.ru_utime + usage.ru_stime
            main.peak_bytes = max(main.peak_bytes, usage.ru_maxrss * MAXRSS_BYTES)
            if pid == main.process.pid and main.returncode is None:
                main.returncode = os.waitstatus_to_exitcode(status)
            elif status and main.returncode == -signal.SIGTERM and main.is_launcher(pid):
                # A shell has died of the cancel, and would have passed this status on.
                main.returncode = os.waitstatus_to_exitcode(status)

    def _finish(self, main: _MainProcess) -> None:
        assert main.returncode is not None
        self._main = None
        for output in main.outputs:
            self._poll.unregister(output.fd)
        stdout, stderr = [each.finish(keep=self._orphaned) for each in main.outputs] or (b"", b"")
        errors = [output.error for output in main.outputs if output.error]
        cause = f"cannot keep its output in {self._config.blobs}: {errors[0]}" if errors else ""
        (scratch.remove if main.attempt == messages.WORKER else scratch.renew)(self._config.scratch)
        leftovers = len(main.sweep.signalled) if main.sweep and main.left_others else 0
        status = main.attempt, main.returncode, leftovers, time.monotonic() - main.began, cause
        ended = messages.TreeEnded(*status, stdout, stderr, main.cpu_s, main.peak_bytes)
        if not self._orphaned:  # or an agent that wakes would take the kill for the job's own end
            self._send(ended)
