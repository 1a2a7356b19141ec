"""The agent's children: its fork servers, and whatever it inherits as a subreaper."""

import marshal
import os
import signal
import socket
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial

from sexton.agent.server_specs import ServerSpec, ServerSpecs, StartedServer
from sexton.contain import channel, messages, rundir, shortage, sweep
from sexton.contain.containment import Containment
from sexton.contain.process import Process, identify, table
from sexton.contain.startup import raise_file_limit
from sexton.model.jobs import Context
from sexton.wire.loop import Callback, Loop, Timer
from sexton.wire.stream import ByteStream

# Descriptors in transit count against a limit, and a burst of forks would hold up running jobs.
_MAX_UNANSWERED = 8

OnMessage = Callable[[object], None]


class ForkServer:
    """If it dies, the channels of the keepers that it had yet to fork simply close."""

    process: Process | None = None  # as a `KeeperSource`, it is not itself the keeper

    def __init__(self, loop: Loop, started: StartedServer, containment: type[Containment]) -> None:
        self._loop = loop
        self._socket = started.socket
        self.own = identify(started.pid)
        self.stream = ByteStream(loop, self._socket, self._on_frames, self.close)
        self.containment = containment
        self.has_answered = self.is_reaped = False
        self.listeners: dict[str, OnMessage] = {}  # by the marks of its keepers
        self._waiting: dict[str, tuple[bytes, list[int]]] = {}
        self._unswept: set[str] = set()
        self._unanswered = 0

    def fork(self, mark: str, grace_s: float, fds: list[int], listener: OnMessage) -> None:
        copies: list[int] = []
        try:
            copies.extend(map(os.dup, fds))
        except OSError:
            _close_all(copies)
            raise
        self._waiting[mark] = marshal.dumps((mark, grace_s), 4), copies
        self.listeners[mark] = listener
        self._send_requests()

    def forget(self, mark: str) -> None:
        del self.listeners[mark]
        if mark in self._waiting:
            _close_all(self._waiting.pop(mark)[1])

    def may_hold(self, mark: str) -> bool:
        """It is woken, as somebody waits for it."""
        if holds := mark in self._unswept and not self.is_reaped:
            self.signal(signal.SIGCONT)
        return holds

    def _on_frames(self, buffer: bytearray) -> None:
        for mark, *frame in channel.unpack(buffer):
            message = messages.decode(tuple(frame), messages.FROM_FORK_SERVER)
            if type(message) is messages.ForkAnswered:
                self._unanswered, self.has_answered = self._unanswered - 1, True
                continue
            if type(message) is messages.KeeperSwept:
                self._unswept.discard(mark)
            self._tell(mark, message)
        self._send_requests()

    def _tell(self, mark: str, message: object) -> None:
        if listener := self.listeners.get(mark):
            listener(message)

    def _send_requests(self) -> None:
        while self._waiting and (self._unanswered < _MAX_UNANSWERED or self.stream.closed):
            request, fds = self._waiting.pop(mark := next(iter(self._waiting)))
            try:
                socket.send_fds(self._socket, [request.ljust(channel.FORK_REQUEST_BYTES)], fds)
                self._unanswered += 1
                self._unswept.add(mark)
            except OSError as error:
                if shortage.is_shortage(error):
                    self._loop.soon(partial(self._tell, mark, messages.not_started(error)))
            _close_all(fds)

    def signal(self, signum: int) -> None:
        if not self.is_reaped:  # our child, so the pid is still its own
            os.kill(self.own.pid, signum)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.close()

    def close(self) -> None:
        self.stream.close()
        self._send_requests()


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)


class ForkServers:
    def __init__(self, loop: Loop, run_dir: str, blobs: str, kind: type[Containment]) -> None:
        self._loop = loop
        self._run_dir = run_dir
        self._containment = kind
        self._specs = ServerSpecs(run_dir, blobs, kind.name)
        raise_file_limit()  # each slot takes four descriptors
        self._servers: dict[Hashable, ForkServer] = {}
        self._unreaped: dict[int, ForkServer] = {}
        self.keeper_pids: set[int] = set()
        # A shell that execs the agent leaves it children that belong to no job.
        self._unrelated = set(table.children(os.getpid()))
        self.on_sigchld: dict[Callback, None] = {}  # called in order, after the reaping
        kind.set_up_process()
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
        self.close_unused()
        return self.adopt(self._specs.start(spec))

    def close_unused(self) -> None:
        """One that is still starting would not notice for as long as its imports take."""
        for key in [key for key, server in self._servers.items() if not server.listeners]:
            server = self._servers.pop(key)
            server.stream.drain()
            (server.close if server.has_answered else server.kill)()

    def adopt(self, started: StartedServer) -> ForkServer:
        server = ForkServer(self._loop, started, self._containment)
        self._servers[started.key] = self._unreaped[started.pid] = server
        self._unrelated.discard(started.pid)
        self.write_records()
        self._loop.soon(self._on_sigchld)  # it may have died before anybody listened
        return server

    def write_records(self) -> None:
        """So that the next agent waits for them to finish their sweeps."""
        for pid, server in self._unreaped.items():
            rundir.write_record(self._record_of(pid), [server.own])

    def _record_of(self, pid: int) -> str:
        return rundir.record_path(self._run_dir, f"server-{pid}")

    def spare(self, pid: int) -> None:
        """A child that the controller in this process has started."""
        self._unrelated.add(pid)

    def spared(self) -> set[int]:
        """The children that are not the orphans of a killed keeper."""
        return self._unreaped.keys() | self.keeper_pids | self._unrelated

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while pid := os.waitpid(-1, os.WNOHANG)[0]:
                self._unrelated.discard(pid)
                if server := self._unreaped.pop(pid, None):
                    server.is_reaped = True
                    with suppress(OSError):
                        os.unlink(self._record_of(pid))

    def _on_sigchld(self) -> None:
        self.reap()
        for callback in list(self.on_sigchld):
            callback()

    def close(self, then: Callable[[bool], None]) -> None:
        """Each server exits when its last keeper has. `then` learns whether all did so in time."""
        while self._servers:
            self._servers.popitem()[1].close()
        self._signal_servers(signal.SIGCONT)
        timeout = Timer(self._loop)

        def check() -> None:
            if not self._unreaped and timeout.is_set:
                timeout.clear()
                then(True)

        def give_up() -> None:
            self._signal_servers(signal.SIGKILL)
            then(False)

        self.on_sigchld[check] = None
        timeout.set(sweep.STUCK_AFTER_S, give_up)
        check()

    def _signal_servers(self, signum: int) -> None:
        for server in self._unreaped.values():
            server.signal(signum)
