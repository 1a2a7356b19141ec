"""The agent's children: its fork servers, and whatever it inherits as a subreaper."""

import marshal
import os
import resource
import signal
import socket
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress

from sexton.agent.server_specs import ServerSpec, ServerSpecs, StartedServer
from sexton.contain import channel, process, sweep
from sexton.contain.containment import containment
from sexton.model.jobs import Context
from sexton.wire.loop import Callback, Loop, Timer
from sexton.wire.stream import ByteStream

# Descriptors in transit count against a limit, and a burst of forks would hold up running jobs.
_MAX_UNANSWERED = 8


class ForkServer:
    """If it dies, the channels of the keepers that it had yet to fork simply close."""

    def __init__(self, loop: Loop, started: StartedServer) -> None:
        self.pid, self._socket = started.pid, started.socket
        self.stream = ByteStream(loop, self._socket, self._on_answers, self.close)
        self._waiting: deque[tuple[bytes, list[int]]] = deque()
        self._unanswered = 0
        self.containment = containment()
        self.keepers = 0
        self.process: process.Process | None = None

    def fork(self, mark: str, grace_s: float, fds: list[int]) -> None:
        self._waiting.append((marshal.dumps((mark, grace_s), 4), list(map(os.dup, fds))))
        self._send_requests()

    def _on_answers(self, answers: bytearray) -> None:
        self._unanswered -= len(answers)
        answers.clear()
        self._send_requests()

    def _send_requests(self) -> None:
        while self._waiting and (self._unanswered < _MAX_UNANSWERED or self.stream.closed):
            request, fds = self._waiting.popleft()
            with suppress(OSError):
                socket.send_fds(self._socket, [request.ljust(channel.FORK_REQUEST_BYTES)], fds)
                self._unanswered += 1
            for fd in fds:
                os.close(fd)

    def close(self) -> None:
        self.stream.close()
        self._send_requests()


class ForkServers:
    def __init__(self, loop: Loop, run_dir: str, blobs: str) -> None:
        self._loop = loop
        self._specs = ServerSpecs(run_dir, blobs)
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with suppress(ValueError, OSError):  # each slot takes four descriptors
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._servers: dict[Hashable, ForkServer] = {}
        self._server_pids: set[int] = set()
        self.keeper_pids: set[int] = set()
        # A shell that execs the agent leaves it children that belong to no job.
        self._unrelated = set(process.table.children(os.getpid()))
        self.on_sigchld: dict[Callback, None] = {}  # called in order, after the reaping
        containment().set_up_process()
        loop.on_signal(signal.SIGCHLD, self._on_sigchld)

    def for_commands(self) -> ForkServer:
        return self._server(self._specs.for_commands())

    def for_workers(self, context: Context, env: dict[bytes, bytes]) -> ForkServer:
        flags, path = (list(map(os.fsdecode, each)) for each in (context.flags, context.path))
        imports = (context.preload, context.cwd, context.path, context.pool + context.generation)
        preload = imports if context.preload else None
        spec = self._specs.for_workers(os.fsdecode(context.python), flags, path, env, preload)
        return self._server(spec)

    def _server(self, spec: ServerSpec) -> ForkServer:
        if spec.key in self._servers and not self._servers[spec.key].stream.closed:
            return self._servers[spec.key]
        for unused in [key for key, server in self._servers.items() if not server.keepers]:
            self._servers.pop(unused).close()
        return self.adopt(self._specs.start(spec))

    def adopt(self, started: StartedServer) -> ForkServer:
        server = self._servers[started.key] = ForkServer(self._loop, started)
        self._server_pids.add(server.pid)
        self._unrelated.discard(server.pid)
        self._loop.soon(self._on_sigchld)  # it may have died before anybody listened
        return server

    def spare(self, pid: int) -> None:
        """A child that the controller in this process has started."""
        self._unrelated.add(pid)

    def spared(self) -> set[int]:
        """The children that are not the orphans of a killed keeper."""
        return self._server_pids | self.keeper_pids | self._unrelated

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self._server_pids.discard(pid)
                self._unrelated.discard(pid)

    def _on_sigchld(self) -> None:
        self.reap()
        for callback in list(self.on_sigchld):
            callback()

    def kill(self, server: object) -> None:
        if isinstance(server, ForkServer) and server.pid in self._server_pids:
            os.kill(server.pid, signal.SIGKILL)
            server.close()

    def close(self, then: Callable[[bool], None]) -> None:
        """Each server exits when its last keeper has. `then` learns whether all did so in time."""
        while self._servers:
            self._servers.popitem()[1].close()
        self._signal_servers(signal.SIGCONT)
        timeout = Timer(self._loop)

        def check() -> None:
            if not self._server_pids and timeout.is_set:
                timeout.clear()
                then(True)

        def give_up() -> None:
            self._signal_servers(signal.SIGKILL)
            then(False)

        self.on_sigchld[check] = None
        timeout.set(sweep.STUCK_AFTER_S, give_up)
        check()

    def _signal_servers(self, signum: int) -> None:
        for pid in self._server_pids:  # children that we have not reaped, so the pids are theirs
            os.kill(pid, signum)
