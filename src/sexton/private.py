"""The process behind a private pool: a controller and an agent, which end when their client does.

It is in a session of its own, so a terminal's signals reach the client alone.
"""

import os
import shutil
import signal
import socket
from contextlib import suppress

from sexton.agent.agent import Agent
from sexton.contain import instance
from sexton.contain.process import Process, is_alive, open_handle
from sexton.contain.startup import start_clean
from sexton.controller.controller import Controller
from sexton.wire.loop import Loop, Timer

# Without a pidfd, a client whose forked child holds its socket is looked at this often.
_LOOK_S = 0.5


class _Stack:
    def __init__(self, connection: int, client: Process, directory: str, cpus: int) -> None:
        self.loop = Loop()
        self.clean = False
        self._client = client
        self._controller = Controller(self.loop, directory, self._quit)
        name = os.uname().nodename
        self._agent = Agent(self.loop, name, cpus, directory, directory, self._controller.apply)
        self._controller.add_node(name, cpus, self._agent.receive)
        self.stream = self._controller.add_client(socket.socket(fileno=connection), self._abandon)
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self.loop.on_signal(signum, self._on_signal)
        self._quitting = False
        self._handle: int | None = None
        with suppress(ProcessLookupError):
            self._handle = open_handle(client)
        if self._handle is None:
            self._look()
        else:
            self.loop.watch(self._handle, self._abandon)

    def _look(self) -> None:
        if is_alive(self._client):
            Timer(self.loop).set(_LOOK_S, self._look)
        else:
            self._abandon()

    def _abandon(self) -> None:
        if self._handle is not None:
            self.loop.watch(self._handle, None)
        self.stream.close()
        self._quit(force=False)

    def _on_signal(self) -> None:
        self._quit(force=self._quitting)

    def _quit(self, force: bool) -> None:
        self._quitting = self._controller.refusing = True
        self._controller.stop_all("kill" if force else "cancel")
        self._controller.settle()
        self._agent.close(force, self._on_closed)

    def _on_closed(self, clean: bool) -> None:
        self.clean = clean
        self.loop.stop()


def main(connection: int, lock: int, client: tuple[int, int], directory: str, cpus: int) -> None:
    start_clean([connection, lock])
    instance.clear_abandoned()
    stack = _Stack(connection, Process(*client), directory, cpus)
    stack.loop.run()
    # A client that lives may have results yet to read, so it removes the directory itself.
    if not stack.stream.finish(lambda: is_alive(Process(*client))) and stack.clean:
        shutil.rmtree(directory, ignore_errors=True)
    os._exit(0 if stack.clean else instance.STUCK_STATUS)
