"""The base of engines whose allocation is a few processes on this machine, such as `ssh`.

A launcher starts them and holds their stdin, on which it passes the ticket, and then `cancel` or
`kill`. It is detached, so it outlives a controller, and holds a lock that tells the next one so.
"""

import fcntl
import os
import select
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from contextlib import suppress

import msgspec

from sexton.contain import shortage, spawn, startup
from sexton.engines import Allocation, AllocationStatus
from sexton.model.units import show_returncode

# After `kill`, a process that has not ended in this time is out of touch with its node.
_KILL_TIMEOUT_S = 6.0
_POLL_S = 0.02
_OUT_OF_TOUCH = 255  # ssh's status, and that of the others when they lose a node


class ProcessEngine(ABC):
    fastest_s = 0.05
    slowest_s = 2.0

    @abstractmethod
    def commands(self, allocation: Allocation) -> list[list[str]]: ...

    def submit(self, allocation: Allocation) -> str:
        directory, request = allocation.directory, allocation.request
        commands = self.commands(allocation)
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
                env=request.env,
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
                    found[each.name] = AllocationStatus(pid, "running", ended=_count_ends(each))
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


def _start(argv: list[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(argv, bufsize=0, stdin=subprocess.PIPE, process_group=0)


def tend(directory: str, commands: list[list[str]]) -> None:
    """The launcher's main function."""
    shortage.start_waiting(spares=0)
    wakeup, _ = startup.signal_pipe()
    signal.signal(signal.SIGCHLD, lambda *_: None)
    children: list[subprocess.Popen[bytes]] = []
    statuses = []
    for argv in commands:
        try:
            children.append(shortage.retry(_start, argv))
        except OSError as error:
            print(f"cannot run {argv[0]}: {error.strerror}", flush=True)
            statuses.append(127)

    def pass_on(data: bytes) -> None:
        for child in children:
            with suppress(OSError):
                assert child.stdin
                child.stdin.write(data)

    with open(f"{directory}/ticket", "rb") as ticket:
        pass_on(ticket.read())
    deadline = None
    while running := sum(child.poll() is None for child in children):
        if running < len(commands):
            note_ends(directory, len(commands) - running)
        if deadline and time.monotonic() > deadline:
            for child in children:
                if child.returncode is None:  # not reaped, so the group is still its own
                    with suppress(OSError):
                        os.killpg(child.pid, signal.SIGKILL)
        for fd in select.select([0, wakeup], [], [], deadline and _POLL_S)[0]:
            data = os.read(fd, 4096)
            if fd == 0:
                pass_on(data)
            if fd == 0 and b"kill" in data and not deadline:
                deadline = time.monotonic() + _KILL_TIMEOUT_S
                for child in children:
                    child.send_signal(signal.SIGCONT)
    with open(f"{directory}/statuses", "wb") as file:
        file.write(msgspec.json.encode(statuses + [child.returncode for child in children]))
