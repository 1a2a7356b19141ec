"""What a link connects to: the protocol, and the processes of a pool with no state directory."""

import fcntl
import os
import shutil
import socket
import subprocess
from collections.abc import Sequence
from typing import Protocol

import msgspec

from sexton.contain import rundir, spawn
from sexton.contain.containment import containment
from sexton.contain.process import identify
from sexton.model.nodes import ControllerSettings
from sexton.model.units import show_returncode


class Transport(Protocol):
    owner: int
    blobs: str  # where results are found
    incoming: str  # where arguments are put
    durable: bool  # it has a journal, which owns the files
    private: bool  # it ends with this client
    socket: socket.socket

    def reconnect(self, was_dismissed: bool) -> bool:
        """Blocks until `socket` is a new connection. Returns False if there will be none."""

    def abandon(self) -> None:
        """Ends the connection for good, and by force. Any thread may call it."""

    def bury(self) -> str:
        """Makes sure that what is ours is gone. Returns how it ended, if not as it should."""

    def disown(self) -> None: ...


def new_owner() -> int:
    return int.from_bytes(os.urandom(7))


def make_private(settings: ControllerSettings) -> int:
    containment()  # a bad setting is reported here, and not by a process that dies
    spawn.check_interpreter()
    pid, start = identify(os.getpid())
    settings.client, settings.owner = (pid, start), new_owner()
    return settings.owner


def above_stdio(fd: int) -> int:
    """If the client closed its stdin or stdout, a new descriptor lands in their place."""
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return moved


def blocking_socket(fd: int) -> socket.socket:
    sock = socket.socket(fileno=above_stdio(fd))
    sock.setblocking(True)  # whatever `setdefaulttimeout` says
    return sock


def start(
    argv: list[str], fds: Sequence[int], output: tuple[int, int] | None
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=output and output[0],
        stderr=output and output[1],
        pass_fds=fds,
        start_new_session=True,
    )


class PrivateTransport:
    durable = False
    private = True

    def __init__(self, settings: ControllerSettings, output: tuple[int, int] | None = None) -> None:
        """`output` replaces the stdout and stderr that workers and uncaptured commands get."""
        self.owner = make_private(settings)
        self.blobs, lock = rundir.create()
        self.incoming = self.blobs
        self._lock = above_stdio(lock)
        ours, theirs = (end.detach() for end in socket.socketpair())
        theirs = above_stdio(theirs)
        self.socket = blocking_socket(ours)
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        likely = settings.setup and ("commands" if output else flags)
        arguments = (theirs, self._lock, self.blobs, msgspec.json.encode(settings), likely)
        try:
            argv = spawn.argv(spawn.PRIVATE_POOL, *arguments)
            self._process = start(argv, (theirs, self._lock), output)
        except BaseException:
            shutil.rmtree(self.blobs)
            self.disown()
            raise
        finally:
            os.close(theirs)

    def reconnect(self, was_dismissed: bool) -> bool:
        return False

    def abandon(self) -> None:
        self._process.kill()

    def bury(self) -> str:
        returncode = self._process.wait()
        # With SIGCHLD ignored the status is lost and reads as 0, but a record shows a keeper.
        if returncode == 0 and not rundir.records(self.blobs):
            shutil.rmtree(self.blobs, ignore_errors=True)
        elif returncode != rundir.STUCK_STATUS:
            rundir.clear(self.blobs)
        orderly = returncode in (0, rundir.STUCK_STATUS)
        return "" if orderly else f"its controller ended, with {show_returncode(returncode)}"

    def disown(self) -> None:
        self.socket.close()
        os.close(self._lock)


def private_backend(
    settings: ControllerSettings,
    state: str | os.PathLike[str] | None,
    output: tuple[int, int] | None = None,
) -> Transport:
    if state is None:
        return PrivateTransport(settings, output)
    from sexton.client.transports.service import JournaledTransport
    from sexton.store.state_dir import StateDirectory

    return JournaledTransport(StateDirectory(state), settings, output)
