"""Starts the processes of a private pool, and makes sure in the end that they are gone."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys

from sexton.contain import instance, launch
from sexton.contain.process import identify
from sexton.contain.trees import containment


def _above_stdio(fd: int) -> int:
    """If the client closed its stdin or stdout, a new descriptor lands in their place."""
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return moved


class Stack:
    def __init__(self, cpus: int, output: tuple[int, int] | None = None) -> None:
        """`output` replaces the stdout and stderr that workers and uncaptured commands get."""
        containment()  # a bad setting is reported here, and not by a process that dies
        self.directory, lock = instance.create()
        self._lock = _above_stdio(lock)
        ours, theirs = (_above_stdio(end.detach()) for end in socket.socketpair())
        self.socket = socket.socket(fileno=ours)
        self.socket.setblocking(True)  # whatever `setdefaulttimeout` says
        arguments = (theirs, self._lock, tuple(identify(os.getpid())), self.directory, cpus)
        path = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
        try:
            self._process = subprocess.Popen(
                launch.command(sys.executable, ["-S"], path, f"sexton.private.main{arguments!a}"),
                stdin=subprocess.DEVNULL,
                stdout=output and output[0],
                stderr=output and output[1],
                pass_fds=(theirs, self._lock),
                start_new_session=True,
            )
        except BaseException:
            shutil.rmtree(self.directory)
            self.disown()
            raise
        finally:
            os.close(theirs)

    def kill(self) -> None:
        self._process.kill()

    def bury(self) -> int:
        """Waits for the process, sweeps what it did not, and returns its returncode."""
        returncode = self._process.wait()
        # With SIGCHLD ignored the status is lost and reads as 0, but a record shows a keeper.
        if returncode == 0 and not instance.records(self.directory):
            shutil.rmtree(self.directory, ignore_errors=True)
        elif returncode != instance.STUCK_STATUS:
            instance.clear(self.directory)
        return returncode

    def disown(self) -> None:
        self.socket.close()
        os.close(self._lock)
