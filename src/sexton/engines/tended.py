"""The base of engines whose allocation is a few processes on this machine, such as `ssh`.

A launcher starts them and holds their stdin, on which it passes the ticket, and then `cancel` or
`kill`. It is detached, so it outlives a controller, and holds a lock that tells the next one so.
"""

import fcntl
import os
import signal
import subprocess
from abc import ABC, abstractmethod
from contextlib import suppress

import msgspec

from sexton.contain import shortage, spawn, startup
from sexton.engines import Allocation, AllocationStatus
from sexton.engines.node_command import NodeCommand
from sexton.model import set_up
from sexton.model.units import show_returncode
from sexton.wire.loop import Loop, Timer

LOGIN_PLAN = "logins"  # if an allocation has this file, its commands are runs of `ssh`
# After `kill`, a process that has not ended in this time is out of touch with its node.
_KILL_TIMEOUT_S = 6.0
_OUT_OF_TOUCH = 255  # ssh's status, and that of the others when they lose a node


class ProcessEngine(ABC):
    fastest_s = 0.05
    slowest_s = 2.0

    @abstractmethod
    def commands(self, allocation: Allocation) -> list[list[str]]: ...

    def submit(self, allocation: Allocation) -> str:
        directory, request = allocation.directory, allocation.request
        commands = self.commands(allocation)
        checksums = set_up.checksums(request.env).encode()
        os.mkfifo(f"{directory}/control", 0o600)
        with (
            open(f"{directory}/control", "r+b", buffering=0) as control,
            open(f"{directory}/lock", "wb") as lock,
            open(f"{directory}/log", "ab") as log,
        ):
            fcntl.flock(lock, fcntl.LOCK_EX)
            launcher = shortage.retry(
                subprocess.Popen,
                spawn.argv(spawn.PILOT_LAUNCHER, directory, commands),
                stdin=control,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                env=request.env | {set_up.INHERITED.encode(): checksums},
                cwd=request.cwd if os.path.isdir(request.cwd) else "/",
                start_new_session=True,
            )
            lock.write(b"%d" % launcher.pid)
        return str(launcher.pid)  # subprocess reaps it, on some later call

    def poll(self, prefix: str, allocations: list[Allocation]) -> dict[str, AllocationStatus]:
        subprocess._cleanup()  # type: ignore[attr-defined]
        found = {}
        for each in allocations:
            with suppress(FileNotFoundError), open(f"{each.directory}/lock", "r+") as lock:
                pid = lock.read()
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    words, ended = _waits_for(each), _count_ends(each)
                    found[each.name] = AllocationStatus(pid, "running", words, ended=ended)
                else:
                    found[each.name] = _end_of(each, pid)
        return found

    def cancel(self, allocations: list[Allocation]) -> None:
        """One that never had an agent may be held up where nothing listens, as in connecting."""
        _send([each for each in allocations if each.joined], b"cancel\n")
        self.kill([each for each in allocations if not each.joined])

    def kill(self, allocations: list[Allocation]) -> None:
        _send(allocations, b"kill\n")


Tended = ProcessEngine  # its name in 0.1.0


def note_ends(directory: str, count: int) -> None:
    """As the size of a file, which is never seen half written."""
    with suppress(OSError), open(f"{directory}/ended", "ab") as file:
        file.truncate(count)


def note_wait(directory: str, words: str) -> None:
    """They are the pilot's reason for as long as it is pending."""
    with suppress(OSError), open(f"{directory}/waiting", "w") as file:
        file.write(words)


def _waits_for(allocation: Allocation) -> str:
    with suppress(OSError), open(f"{allocation.directory}/waiting") as file:
        return file.read()
    return ""


def _count_ends(allocation: Allocation) -> int:
    with suppress(OSError):
        return os.path.getsize(f"{allocation.directory}/ended")
    return 0


def _end_of(allocation: Allocation, pid: str) -> AllocationStatus:
    try:
        with open(f"{allocation.directory}/statuses", "rb") as file:
            statuses = msgspec.json.decode(file.read(), type=list[int])
    except (FileNotFoundError, msgspec.DecodeError):
        return AllocationStatus(pid, "gone", "its launcher was killed", certain=False)
    worst = max(statuses, key=abs)
    text = f"{allocation.request.engine} ended with {show_returncode(worst)}"
    return AllocationStatus(pid, "gone", text, all(0 <= each < _OUT_OF_TOUCH for each in statuses))


def _send(allocations: list[Allocation], line: bytes) -> None:
    for each in allocations:
        with suppress(OSError):  # nobody reads it any more
            fd = os.open(f"{each.directory}/control", os.O_WRONLY | os.O_NONBLOCK)
            with open(fd, "wb", buffering=0) as control:
                control.write(line)


class _Launcher:
    def __init__(self, directory: str, commands: list[list[str]]) -> None:
        self.loop = loop = Loop()
        self._directory = directory
        self._timer = Timer(loop)
        with open(f"{directory}/ticket", "rb") as file:
            ticket = file.read()
        if os.path.exists(path := f"{directory}/{LOGIN_PLAN}"):
            from sexton.engines.ssh_connection import LoginPlan, Logins, SshConnection

            with open(path, "rb") as file:
                logins = Logins(loop, msgspec.msgpack.decode(file.read(), type=LoginPlan), ticket)
            os.unlink(path)
            startup.raise_file_limit()
            self._nodes: list[NodeCommand] = [
                SshConnection(argv, logins, rank, self._on_end)
                for rank, argv in enumerate(commands)
            ]
        else:
            self._nodes = [NodeCommand(argv, ticket, self._on_end) for argv in commands]
        loop.on_signal(signal.SIGCHLD, self._check)
        loop.watch(0, self._pass_on)
        for node in self._nodes:
            node.start()

    def _check(self) -> None:
        for node in self._nodes:
            node.check()

    def _pass_on(self) -> None:
        data = os.read(0, 4096)
        for node in self._nodes:
            node.send(data)
        if b"kill" in data and not self._timer.is_set:
            self._signal(signal.SIGCONT)
            self._timer.set(_KILL_TIMEOUT_S, lambda: self._signal(signal.SIGKILL))

    def _signal(self, signum: signal.Signals) -> None:
        for node in self._nodes:
            node.signal(signum)

    def _on_end(self) -> None:
        statuses = [node.status for node in self._nodes if node.status is not None]
        if len(statuses) < len(self._nodes):
            note_ends(self._directory, len(statuses))
            return
        with open(f"{self._directory}/statuses", "wb") as file:
            file.write(msgspec.json.encode(statuses))
        self.loop.stop()


def tend(directory: str, commands: list[list[str]]) -> None:
    """The launcher's main function."""
    shortage.start_waiting(spares=0)
    _Launcher(directory, commands).loop.run()
