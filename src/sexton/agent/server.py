"""The agent's own socket. A connection says whether it is a worker or a client.

A worker offers itself, and is known by the socket's credentials. A client is a running job that
submits jobs. Its bytes are passed to the controller unread, and it is never signalled for that.
"""

import os
import socket
from contextlib import suppress
from itertools import count

from sexton.agent.session import Session
from sexton.agent.slots.external import ExternalWorker
from sexton.agent.slots.pool import SlotPool
from sexton.contain.rundir import AGENT_SOCKET
from sexton.protocol.agent import Tunnel
from sexton.wire import frames, greetings
from sexton.wire.stream import ByteStream, UnixListener, peer_is_us

_MAX_LINE = 100
_MAX_SILENT = 256


class AgentSocket:
    def __init__(self, slots: SlotPool, session: Session) -> None:
        self._slots = slots
        self._loop = slots.node.loop
        self._session = session
        self._tunnels: dict[int, ByteStream] = {}
        self._numbers = count(1)
        self._silent: dict[int, ByteStream] = {}  # those that have yet to say what they are
        path = f"{slots.node.run_dir}/{AGENT_SOCKET}"
        listener = UnixListener(path, self._loop, self._accept, lambda _: self._close_silent())

        def listen() -> None:
            with suppress(OSError):  # some file systems take no sockets, and most jobs need none
                listener.ensure()

        listen()
        slots.node.directory.on_check.append(listen)

    def _close_silent(self) -> None:
        if self._silent:
            self._silent.pop(next(iter(self._silent))).close()

    def _accept(self, sock: socket.socket) -> None:
        if not peer_is_us(sock):
            sock.close()
            return
        number, attempt = next(self._numbers), 0

        def received(buffer: bytearray) -> None:
            nonlocal attempt
            if not attempt and (buffer.count(b"\n") >= 2 or len(buffer) > 2 * _MAX_LINE):
                del self._silent[number]
                attempt = self._greet(number, stream, sock, buffer)
            if attempt and buffer and number in self._tunnels:
                self._session.send(Tunnel(number, attempt, bytes(buffer)))
            if attempt:
                buffer.clear()

        def ended() -> None:
            self._silent.pop(number, None)
            if self._tunnels.pop(number, None):
                self._session.send(Tunnel(number, attempt, b""))

        if len(self._silent) >= _MAX_SILENT:
            self._close_silent()
        stream = self._silent[number] = ByteStream(self._loop, sock, received, ended)

    def _greet(self, number: int, stream: ByteStream, sock: socket.socket, data: bytearray) -> int:
        """The second line is a client's attempt, which is returned, or a worker's Python."""
        try:
            role, refusal = greetings.take(data), ""
        except frames.BadFrame as error:
            role, refusal = None, str(error)
        line, _, data[:] = bytes(data).partition(b"\n")
        text = line[:_MAX_LINE].decode("latin-1")
        session, attempt = self._session, int(text) if line.isdigit() else 0
        session.single_out(range(attempt, attempt + 1))
        if role == "worker" and not session.leaving:
            self._slots.add_external(ExternalWorker(self._slots.node, stream, sock, text))
        elif role == "client" and session.peer and session.attempts.running(attempt):
            self._tunnels[number] = stream
            return attempt
        else:
            stream.write(os.fsencode(refusal))
            stream.flush()
            stream.close()
        return -1

    def receive(self, tunnel: Tunnel) -> None:
        if stream := self._tunnels.get(tunnel.id):
            stream.write(tunnel.data)
            if not tunnel.data:
                stream.flush()
                self._tunnels.pop(tunnel.id).close()

    def disconnect(self) -> None:
        """The clients will connect again."""
        while self._tunnels:
            self._tunnels.popitem()[1].close()
