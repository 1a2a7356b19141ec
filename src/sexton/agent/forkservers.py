"""The agent's children: its fork servers, and whatever it inherits as a subreaper."""

import marshal
import os
import resource
import signal
import socket
from collections import deque
from collections.abc import Hashable
from contextlib import suppress

from sexton.agent.server_specs import ServerSpec, ServerSpecs, StartedServer
from sexton.contain import forkserver
from sexton.contain.containment import become_subreaper
from sexton.contain.process import Process, table
from sexton.model.jobs import Context
from sexton.wire.loop import Callback, Loop
from sexton.wire.stream import ByteStream

# Descriptors in transit count against a limit, and a burst of forks would hold up running jobs.
_AT_ONCE = 8


class ForkServer:
    """A fork server. If it dies, the channels of the keepers that it owed us simply close."""

    def __init__(self, loop: Loop, started: StartedServer) -> None:
        self.pid, self._socket = started.pid, started.socket
        self._stream = ByteStream(loop, self._socket, self._on_answers, self.close)
        self._waiting: deque[tuple[bytes, list[int]]] = deque()
        self._unanswered = 0
        self.keepers = 0
        self.process: Process | None = None

    @property
    def closed(self) -> bool:
        return self._stream.closed

    def fork(self, mark: str, grace_s: float, fds: list[int]) -> None:
        self._waiting.append((marshal.dumps((mark, grace_s), 4), list(map(os.dup, fds))))
        self._ask()

    def _on_answers(self, answers: bytearray) -> None:
        self._unanswered -= len(answers)
        answers.clear()
        self._ask()

    def _ask(self) -> None:
        while self._waiting and (self._unanswered < _AT_ONCE or self.closed):
            request, fds = self._waiting.popleft()
            with suppress(OSError):
                socket.send_fds(self._socket, [request.ljust(forkserver.REQUEST_BYTES)], fds)
                self._unanswered += 1
            for fd in fds:
                os.close(fd)

    def close(self) -> None:
        self._stream.close()
        self._ask()


class ForkServers:
    def __init__(self, loop: Loop, directory: str, blobs: str, subreaper: bool) -> None:
        self._loop = loop
        self._recipes = ServerSpecs(directory, blobs)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):  # each slot takes four descriptors
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._servers: dict[Hashable, ForkServer] = {}
        self.server_pids: set[int] = set()
        self.keeper_pids: set[int] = set()
        # A shell that execs the agent bequeaths it children that are none of our business.
        self._strangers = set(table.children(os.getpid()))
        self.on_death: dict[Callback, None] = {}
        if subreaper:
            become_subreaper()
        loop.on_signal(signal.SIGCHLD, self._on_sigchld)

    def for_commands(self) -> ForkServer:
        return self._server(self._recipes.for_commands())

    def for_workers(self, context: Context, env: dict[bytes, bytes]) -> ForkServer:
        flags, path = (list(map(os.fsdecode, each)) for each in (context.flags, context.path))
        preload = (context.preload, context.cwd, context.path, context.pool + context.generation)
        recipe = self._recipes.for_workers(
            os.fsdecode(context.python), flags, path, env, preload if context.preload else None
        )
        return self._server(recipe)

    def _server(self, recipe: ServerSpec) -> ForkServer:
        if recipe.key in self._servers and not self._servers[recipe.key].closed:
            return self._servers[recipe.key]
        for unused in [key for key, server in self._servers.items() if not server.keepers]:
            self._servers.pop(unused).close()
        return self.adopt(self._recipes.start(recipe))

    def adopt(self, started: StartedServer) -> ForkServer:
        server = self._servers[started.key] = ForkServer(self._loop, started)
        self.server_pids.add(server.pid)
        self._strangers.discard(server.pid)
        self._loop.soon(self._on_sigchld)  # it may have died before anybody listened
        return server

    def spare(self, pid: int) -> None:
        """A child that the controller in this process has started."""
        self._strangers.add(pid)

    def spared(self) -> set[int]:
        """The children that are no stray of a killed keeper."""
        return self.server_pids | self.keeper_pids | self._strangers

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self.server_pids.discard(pid)
                self._strangers.discard(pid)

    def _on_sigchld(self) -> None:
        self.reap()
        for callback in list(self.on_death):
            callback()

    def kill(self, server: object) -> None:
        if isinstance(server, ForkServer) and server.pid in self.server_pids:
            os.kill(server.pid, signal.SIGKILL)
            server.close()

    def dismiss(self) -> None:
        """Each server exits when its last keeper has."""
        while self._servers:
            self._servers.popitem()[1].close()
        self.signal_servers(signal.SIGCONT)

    def signal_servers(self, signum: int) -> None:
        for pid in self.server_pids:  # children that we have not reaped, so the pids are theirs
            os.kill(pid, signum)
