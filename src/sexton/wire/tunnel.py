"""Carries an agent's connections to its controller over the stdin and stdout of `ssh`.

It takes the place of `ssh -R`, which many sites forbid, and whose forward stays behind in a shared
master. TLS passes through unread. Each connection has a window, so a frozen agent or controller
fills no memory, and never holds up the words `cancel` and `kill`, which come the same way.
"""

import itertools
import os
import select
import socket
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum

from sexton.contain import shortage
from sexton.wire.loop import Callback, Loop, Timer

BEGINS = b"sexton:tunnel\n"  # what the host prints before this line is text
_HEADER = struct.Struct(
    "!BII"
)  # kind, connection, and a number: for DATA, the size of what follows
_WINDOW_BYTES = 1 << 19
_MAX_CONNECTIONS = 64
_CONNECT_TIMEOUT_S = 2.0
_PROBE_S = 0.1
_FINISH_S = 2.0


class _FrameKind(IntEnum):
    OPEN = 1
    DATA = 2
    TAKEN = 3
    CLOSE = 4
    PORT_CLOSED = 5
    PORT_OPEN = 6
    CANCEL = 7
    KILL = 8


class TunnelDamaged(Exception):
    """Something else has written to its stream."""


class _TunnelledSocket:
    def __init__(self, end: "_TunnelEnd", number: int, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._end, self._number, self.socket = end, number, sock
        self.unwritten = bytearray()
        self.under_way = 0
        self.is_closing = False
        self.watch()

    def watch(self) -> None:
        may_read = self.under_way < _WINDOW_BYTES and not self.is_closing
        callbacks = self.read if may_read else None, self.write if self.unwritten else None
        self._end.loop.watch(self.socket.fileno(), *callbacks)

    def read(self) -> bool:
        try:
            data = self.socket.recv(1 << 16)
        except OSError as error:
            if shortage.is_shortage(error) or self.socket.fileno() < 0:  # or it is just empty
                return False
            data = b""
        if data:
            self._end.send(_FrameKind.DATA, self._number, len(data), data)
            self.under_way += len(data)
            self.watch()
        else:
            self._end.send(_FrameKind.CLOSE, self._number)
            self.close()
        return bool(data)

    def write(self) -> None:
        if self.socket.fileno() < 0:
            return
        try:
            size = self.socket.send(self.unwritten)
        except OSError as error:  # reading reports the end
            size = 0 if shortage.is_shortage(error) else len(self.unwritten)
        if size:
            del self.unwritten[:size]
            self._end.send(_FrameKind.TAKEN, self._number, size)
        if self.is_closing and not self.unwritten:
            self.close()
        else:
            self.watch()

    def close(self) -> None:
        self._end.loop.watch(self.socket.fileno(), None)
        self.socket.close()
        del self._end.sockets[self._number]


class _TunnelEnd(ABC):
    def __init__(self, loop: Loop, write: Callable[[bytes], object]) -> None:
        self.loop = loop
        self.sockets: dict[int, _TunnelledSocket] = {}
        self._write = write

    def send(self, kind: _FrameKind, number: int = 0, size: int = 0, data: bytes = b"") -> None:
        self._write(_HEADER.pack(kind, number, size) + data)

    def take(self, buffer: bytearray) -> None:
        """Consumes the whole frames. Raises TunnelDamaged."""
        while len(buffer) >= _HEADER.size:
            kind, number, size = _HEADER.unpack_from(buffer)
            if not 0 < kind <= max(_FrameKind) or size > 4 * _WINDOW_BYTES:
                raise TunnelDamaged
            end = _HEADER.size + (size if kind == _FrameKind.DATA else 0)
            if len(buffer) < end:
                return
            data = buffer[_HEADER.size : end]
            del buffer[:end]
            if kind not in (_FrameKind.DATA, _FrameKind.TAKEN, _FrameKind.CLOSE):
                self._on_frame(_FrameKind(kind), number)
            elif (each := self.sockets.get(number)) and kind == _FrameKind.TAKEN:
                each.under_way -= size
                each.watch()
            elif each:
                each.unwritten += data
                each.is_closing = kind == _FrameKind.CLOSE
                each.write()

    @abstractmethod
    def _on_frame(self, kind: _FrameKind, number: int) -> None: ...


class ControllerEnd(_TunnelEnd):
    """In the launcher, beside the controller."""

    def __init__(self, loop: Loop, write: Callable[[bytes], object], address: tuple[str, int]):
        super().__init__(loop, write)
        self._address = address
        self._probe = Timer(loop)

    def send_word(self, word: bytes) -> None:
        self.send(_FrameKind.KILL if b"kill" in word else _FrameKind.CANCEL)

    def _connect(self) -> socket.socket:
        return socket.create_connection(self._address, _CONNECT_TIMEOUT_S)

    def _on_frame(self, kind: _FrameKind, number: int) -> None:
        if kind != _FrameKind.OPEN or number in self.sockets:
            raise TunnelDamaged
        try:
            self.sockets[number] = _TunnelledSocket(self, number, self._connect())
        except OSError as error:
            if isinstance(error, ConnectionRefusedError) and not self._probe.is_set:
                self.send(_FrameKind.PORT_CLOSED)
                self._probe.set(_PROBE_S, self._probe_port)
            self.send(_FrameKind.CLOSE, number)

    def _probe_port(self) -> None:
        try:
            self._connect().close()
        except OSError:
            self._probe.set(_PROBE_S, self._probe_port)
        else:
            self.send(_FrameKind.PORT_OPEN)

    def finish(self) -> None:
        """Hands the controller the agent's last reports."""
        self._probe.clear()
        for each in list(self.sockets.values()):
            with suppress(OSError):
                each.socket.settimeout(_FINISH_S)
                each.socket.sendall(each.unwritten)
            each.close()


class HostEnd(_TunnelEnd):
    """In the guard. It takes over stdout, and listens on loopback for the agent.

    Its port is closed while the controller's is, as agents tell by that when to give up.
    """

    def __init__(self, loop: Loop, on_cancel: Callback, on_kill: Callback) -> None:
        """Raises OSError."""
        super().__init__(loop, self._queue)
        self._on_word = {_FrameKind.CANCEL: on_cancel, _FrameKind.KILL: on_kill}
        self._numbers = itertools.count(1)
        self._pause = Timer(loop)
        self._listener = self._bind(0)
        self.port: int = self._listener.getsockname()[1]
        self._listen()
        self._output, self._unwritten = os.dup(1), bytearray()
        os.dup2(2, 1)
        os.set_blocking(self._output, False)
        self._queue(b"\n" + BEGINS)

    def _bind(self, port: int) -> socket.socket:
        listener = shortage.retry(socket.socket)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.setblocking(False)
        listener.bind(("127.0.0.1", port))
        return listener

    def _listen(self) -> None:
        self._listener.listen()
        self.loop.watch(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        try:
            sock = self._listener.accept()[0]
        except OSError as error:
            if shortage.is_shortage(error) and not isinstance(error, BlockingIOError):
                self.loop.watch(self._listener.fileno(), None)
                self._pause.set(_PROBE_S, self._listen)
            return
        if len(self.sockets) >= _MAX_CONNECTIONS:
            sock.close()
            return
        self.send(_FrameKind.OPEN, number := next(self._numbers))
        self.sockets[number] = _TunnelledSocket(self, number, sock)

    def _on_frame(self, kind: _FrameKind, number: int) -> None:
        try:
            if kind == _FrameKind.PORT_CLOSED:
                self._pause.clear()
                self.loop.watch(self._listener.fileno(), None)
                self._listener.close()
                self._listener = self._bind(self.port)
            elif kind == _FrameKind.PORT_OPEN:
                self._listen()
            else:
                self._on_word[kind]()
        except (OSError, KeyError):
            raise TunnelDamaged from None

    def _queue(self, data: bytes) -> None:
        self._unwritten += data
        self.loop.soon(self._flush)

    def _flush(self) -> None:
        try:
            del self._unwritten[: os.write(self._output, self._unwritten)]
        except OSError as error:
            if not shortage.is_shortage(error):
                self._unwritten.clear()
                self._on_word[_FrameKind.KILL]()
        self.loop.watch(self._output, None, self._flush if self._unwritten else None)

    def finish(self) -> None:
        """Passes on the last that an agent wrote, once it has ended."""
        for each in list(self.sockets.values()):
            while each.read():
                pass
        deadline = time.monotonic() + _FINISH_S
        while self._unwritten and (left_s := deadline - time.monotonic()) > 0:
            select.select([], [self._output], [], left_s)
            self._flush()
