"""A process that a launcher runs for one node, and whose stdin it holds."""

import os
import signal
import subprocess
from contextlib import suppress

from sexton.contain import shortage
from sexton.wire.loop import Callback

CANNOT_RUN = 127


class NodeCommand:
    def __init__(self, argv: list[str], ticket: bytes, on_end: Callback) -> None:
        self.argv = argv
        self.status: int | None = None
        self._ticket = ticket
        self._on_end = on_end
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._spawn(stdin=subprocess.PIPE):
            self.send(self._ticket)

    def _spawn(self, stdin: int, stdout: int | None = None, stderr: int | None = None) -> bool:
        try:
            self._child = shortage.retry(
                lambda: subprocess.Popen(self.argv, 0, None, stdin, stdout, stderr, process_group=0)
            )
        except OSError as error:
            print(f"cannot run {self.argv[0]}: {error.strerror}", flush=True)
            self._end(CANNOT_RUN)
        return self._child is not None

    def send(self, data: bytes) -> None:
        """Such as `cancel` or `kill`."""
        with suppress(OSError):
            if self._child and self._child.stdin:
                self._child.stdin.write(data)

    def check(self) -> None:
        """Some child of this process may have ended."""
        if self._child and (status := self._child.poll()) is not None:
            self._child = None
            self._on_exit(status)

    def _on_exit(self, status: int) -> None:
        self._end(status)

    def _end(self, status: int) -> None:
        self.status = status
        self._on_end()

    def signal(self, signum: signal.Signals) -> None:
        if self._child:  # not reaped, so the group is still its own
            with suppress(OSError):
                os.killpg(self._child.pid, signum)
