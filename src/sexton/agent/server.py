"""The agent's own socket. A connection says whether it is a worker or a client.

A worker offers itself, and is known by the socket's credentials. A client is a running job that
submits jobs. Its bytes are passed to the controller unread, and it is never signalled for that.
"""

import marshal
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from itertools import count

from sexton.agent.session import Session
from sexton.agent.slots.pool import SlotPool
from sexton.contain.process import Process, identify
from sexton.protocol.agent import Tunnel
from sexton.wire import greetings
from sexton.wire.frames import BadFrame
from sexton.wire.stream import ByteStream, peer_is_us, peer_pid, serve, short_path

_MAX_LINE = 100


class Offered:
    """A `sexton worker`. To a slot it is a fork server that has one keeper to give: itself."""

    def __init__(
        self, stream: ByteStream, sock: socket.socket, python: str, where: tuple[str, str]
    ):
        self._stream = stream
        self._socket = sock
        self._where = where
        self.python = python
        pid = peer_pid(sock)
        self.process: Process | None = identify(pid) if pid else None
        self.keepers = 0

    def fork(self, mark: str, grace_s: float, fds: list[int]) -> None:
        with suppress(OSError):  # the slot sees its keeper's channel close
            socket.send_fds(self._socket, [marshal.dumps((*self._where, mark, grace_s), 4)], fds)

    def dismiss(self, again: bool) -> None:
        """With `again`, it is asked for a fresh worker."""
        self._stream.write(b"+" if again else b"")
        self._stream.flush()
        self._stream.close()


class AgentSocket:
    def __init__(
        self, slots: SlotPool, session: Session, is_running: Callable[[int], object]
    ) -> None:
        self._slots = slots
        self._loop = slots.site.loop
        self._session = session
        self._is_running = is_running
        self._tunnels: dict[int, ByteStream] = {}
        self._numbers = count(1)
        self._listener = socket.socket(socket.AF_UNIX)
        with suppress(OSError), short_path(f"{slots.site.instance}/door") as path:
            self._listener.bind(path)
            self._listener.listen(1024)
            serve(self._loop, self._listener, self._take)

    def _take(self, sock: socket.socket) -> None:
        if not peer_is_us(sock):
            sock.close()
            return
        number, attempt = next(self._numbers), 0

        def received(buffer: bytearray) -> None:
            nonlocal attempt
            if not attempt and (buffer.count(b"\n") >= 2 or len(buffer) > 2 * _MAX_LINE):
                attempt = self._greet(number, stream, sock, buffer)
            if attempt and buffer and number in self._tunnels:
                self._session.say(Tunnel(number, attempt, bytes(buffer)))
            if attempt:
                buffer.clear()

        def ended() -> None:
            if self._tunnels.pop(number, None):
                self._session.say(Tunnel(number, attempt, b""))

        stream = ByteStream(self._loop, sock, received, ended)

    def _greet(
        self, number: int, stream: ByteStream, sock: socket.socket, buffer: bytearray
    ) -> int:
        """The second line is a client's attempt, or a worker's version of Python."""
        try:
            role, refusal = greetings.take(buffer), ""
        except BadFrame as error:
            role, refusal = None, str(error)
        line, _, buffer[:] = bytes(buffer).partition(b"\n")
        text = line[:_MAX_LINE].decode("latin-1")
        if role == "worker" and not self._session.leaving:
            site = self._slots.site
            self._slots.admit(Offered(stream, sock, text, (site.instance, site.blobs)))
        elif (
            role == "client"
            and line.isdigit()
            and self._session.peer
            and self._is_running(int(text))
        ):
            self._tunnels[number] = stream
            return int(text)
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
        """The clients will dial again."""
        while self._tunnels:
            self._tunnels.popitem()[1].close()
