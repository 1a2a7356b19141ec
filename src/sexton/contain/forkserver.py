"""The fork server: a clean interpreter that forks a keeper for each request of its agent.

A keeper in turn forks its worker, so keepers and workers share this process's memory and need no
start-up of their own. The orphans of a killed keeper pass to the server, which kills them unasked.
So a keeper and its agent may die together. If the server dies too, they pass on to the agent.
"""

import ctypes  # noqa: F401 (once here, and not in each keeper)
import marshal
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from sexton.contain import messages, shortage, startup
from sexton.contain.channel import FORK_REQUEST_BYTES, FORK_SERVER_FD, Channel
from sexton.contain.containment import KINDS
from sexton.contain.keeper import SPARE_DESCRIPTORS, Keeper, KeeperConfig, WorkerMain
from sexton.contain.members import descendants
from sexton.contain.process import ProcessEntry, table
from sexton.contain.sweep import Sweep

# An agent of version 0.1.0 says only whether it is a subreaper.
_RELEASED_NAMES = {True: "subreaper", False: "group"}


def serve(
    run_dir: str, blobs: str, kind: str | bool, open_files: int, work: WorkerMain | None = None
) -> None:
    containment = KINDS[kind if isinstance(kind, str) else _RELEASED_NAMES[kind]]
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(open_files, hard_limit), hard_limit))
    config = KeeperConfig(run_dir, blobs, "", containment)
    _KeeperParent(config, work, is_released=not isinstance(kind, str)).run()


class _KeeperParent:
    def __init__(self, config: KeeperConfig, work: WorkerMain | None, is_released: bool) -> None:
        """An agent that `is_released` takes a byte for an answer, and sweeps orphans itself."""
        shortage.start_waiting(SPARE_DESCRIPTORS)
        self._config = config
        self._work = work
        self._is_released = is_released
        self._agent = socket.socket(fileno=FORK_SERVER_FD)
        self._channel = Channel(FORK_SERVER_FD)
        self._has_agent = True
        self._keepers: dict[int, str] = {}  # the mark of each pid
        self._unswept: list[str] = []  # the marks of keepers that have died
        self._sweep: Sweep | None = None
        self._unrelated = set(table.children(os.getpid()))  # what a preloaded module started
        self._wakeup = startup.signal_pipe()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        if not is_released:
            config.containment.set_up_process()

    def run(self) -> NoReturn:
        poll = select.poll()
        for fd in (FORK_SERVER_FD, self._wakeup[0]):
            poll.register(fd, select.POLLIN)
        while self._has_agent or self._keepers or (self._sweep and not self._sweep.stuck):
            timeout_ms = self._sweep and max(0, self._sweep.due - time.monotonic()) * 1000
            for fd, _ in shortage.retry(poll.poll, timeout_ms):
                if fd != FORK_SERVER_FD:
                    os.read(fd, 4096)
                elif not self._take_request():
                    self._has_agent = False
                    poll.unregister(fd)
            self._reap()
            if self._sweep:
                self._continue_sweep(self._sweep)
        os._exit(0)

    def _send(self, mark: str, message: NamedTuple) -> None:
        if not self._is_released:
            self._channel.send((mark, *messages.encode(message)))

    def _take_request(self) -> bool:
        """Returns False once the agent is gone."""
        with suppress(OSError):
            shortage.renew_spares()
        try:
            received = shortage.retry(socket.recv_fds, self._agent, FORK_REQUEST_BYTES, 3)
        except ConnectionError:
            return False
        request, fds, flags, _ = received
        if not request:
            return False
        mark, grace_s = marshal.loads(request)
        try:
            if flags & socket.MSG_CTRUNC:
                raise shortage.no_descriptor()
            if (pid := self._config.containment.fork_keeper()) == 0:
                self._run_keeper(self._config._replace(mark=mark), fds, grace_s)
            self._keepers[pid] = mark
        except OSError as error:
            self._send(mark, messages.not_started(error))
            self._send(mark, messages.KeeperSwept())
        for fd in fds:
            os.close(fd)
        self._send(mark, messages.ForkAnswered())
        if self._is_released:
            with suppress(ConnectionError):
                self._agent.send(b".")
        return True

    def _run_keeper(self, config: KeeperConfig, fds: list[int], grace_s: float) -> NoReturn:
        """The status is 0 only if it has left nothing behind."""
        is_clean = False
        try:
            self._agent.close()
            signal.set_wakeup_fd(-1)
            for fd in self._wakeup:
                os.close(fd)
            shortage.stop_waiting()  # while it starts, it had better make room for others
            try:
                keeper = Keeper(config, fds)
                if self._work:
                    keeper.fork_worker(self._work, grace_s)
            except OSError as error:
                Channel(fds[0]).send(messages.encode(messages.not_started(error)))
            else:
                is_clean = keeper.serve()
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(0 if is_clean else 1)

    def _reap(self) -> None:
        """It also wakes a keeper that was stopped, as its job could otherwise never end."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WUNTRACED | os.WNOHANG))[0]:
                pid, status = child
                if os.WIFSTOPPED(status):
                    with suppress(PermissionError):
                        os.kill(pid, signal.SIGCONT)
                elif pid not in self._keepers:
                    self._unrelated.discard(pid)
                elif status == 0:
                    self._send(self._keepers.pop(pid), messages.KeeperSwept())
                else:
                    self._unswept.append(self._keepers.pop(pid))
                    self._sweep = Sweep(self._orphans, 0, self._on_sent)

    def _orphans(self) -> Iterable[ProcessEntry]:
        return descendants(os.getpid(), self._keepers.keys() | self._unrelated)

    def _on_sent(self, signum: int, pids: list[int]) -> None:
        for mark in self._unswept:
            self._send(mark, messages.SignalSent(0, signum, pids))

    def _continue_sweep(self, sweep: Sweep) -> None:
        """Orphans do not say whose they were. If two keepers die, each waits for both trees."""
        # Only we reap our children, so this list is exact.
        if set(table.children(os.getpid())) <= self._keepers.keys() | self._unrelated:
            for mark in self._unswept:
                self._send(mark, messages.KeeperSwept())
            self._sweep, self._unswept = None, []
        elif sweep.step():
            for mark in self._unswept:
                self._send(mark, messages.TreeStuck(0, [pid for pid, _ in sweep.stuck]))
