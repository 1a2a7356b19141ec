"""The agent's children: its fork servers, and whatever it inherits as a subreaper."""

import marshal
import os
import resource
import signal
import socket
import sys
from collections import deque
from collections.abc import Hashable
from contextlib import suppress

from sexton.agent import environment
from sexton.contain import forkserver, instance, launch
from sexton.contain.process import Process, table
from sexton.contain.trees import MARK_WIDTH, become_subreaper, marks
from sexton.model.jobs import Context
from sexton.wire.loop import Callback, Loop
from sexton.wire.stream import Stream

# Descriptors in transit count against a limit, and a burst of forks would hold up running jobs.
_AT_ONCE = 8


class Server:
    """A fork server. If it dies, the channels of the keepers that it owed us simply close."""

    def __init__(self, loop: Loop, argv: list[str], env: dict[bytes, bytes]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            assert theirs.fileno() != forkserver.SOCKET_FD
            handed = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), forkserver.SOCKET_FD)]
            self.pid = os.posix_spawn(argv[0], argv, env, file_actions=handed, setpgroup=0)
        self._stream = Stream(loop, self._socket, self._on_answers, self.close)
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


class Family:
    def __init__(self, loop: Loop, directory: str, blobs: str, subreaper: bool) -> None:
        self._loop = loop
        # Each slot takes four descriptors, so the agent raises its limit. Jobs get the old one.
        open_files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._arguments = f"({directory!a}, {blobs!a}, {subreaper}, {open_files})"
        self._marks = marks() | {instance.mark_name(directory).encode(): b"0" * MARK_WIDTH}
        self._servers: dict[Hashable, Server] = {}
        self.server_pids: set[int] = set()
        self.keeper_pids: set[int] = set()
        # A shell that execs the agent bequeaths it children that are none of our business.
        self._strangers = set(table.children(os.getpid()))
        self.on_death: dict[Callback, None] = {}
        if subreaper:
            become_subreaper()
        loop.on_signal(signal.SIGCHLD, self._on_sigchld)

    def for_commands(self) -> Server:
        call = f"sexton.contain.forkserver.serve{self._arguments}"
        return self._server(None, sys.executable, ["-S"], sys.path, call, dict(os.environb))

    def for_workers(self, context: Context, env: dict[bytes, bytes]) -> Server:
        python = os.fsdecode(context.python)
        flags = list(map(os.fsdecode, context.flags))
        path = [*map(os.fsdecode, context.path), *sys.path]
        key: tuple[Hashable, ...] = (python, tuple(flags), environment.at_startup(env))
        preload = None
        if context.preload:  # what is imported reads the environment, such as its threads
            key += (context.preload, context.pool, frozenset(env.items()))
            preload = (context.preload, context.cwd, context.path)
        call = f"sexton.worker.main.serve_forks({self._arguments}, {preload!a})"
        return self._server(key, python, flags, path, call, env)

    def _server(
        self,
        key: Hashable,
        python: str,
        flags: list[str],
        path: list[str],
        call: str,
        env: dict[bytes, bytes],
    ) -> Server:
        if key in self._servers and not self._servers[key].closed:
            return self._servers[key]
        for unused in [key for key, server in self._servers.items() if not server.keepers]:
            self._servers.pop(unused).close()
        argv = launch.command(python, flags, path, call)
        # Our client may itself be a job, and an audit must not take our keepers for its leftovers.
        env = {name: value for name, value in env.items() if name != b"SEXTON_JOB"}
        server = self._servers[key] = Server(self._loop, argv, env | self._marks)
        self.server_pids.add(server.pid)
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
        if isinstance(server, Server) and server.pid in self.server_pids:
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
