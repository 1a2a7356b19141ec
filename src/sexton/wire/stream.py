"""A socket on the event loop. It never blocks, and what a turn writes leaves in one piece."""

import math
import os
import select
import selectors
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from sexton.contain import shortage
from sexton.wire.loop import Callback, Loop, Timer

Sink = Callable[[bytearray], None]  # consumes what it can of the buffer
OnAccept = Callable[[socket.socket], object]
OnShort = Callable[[OSError], None]

BACKLOG = 4096
_ACCEPT_GAP_S = 0.05
# How long a turn goes on accepting: as long as the last one spent on all else, within these bounds.
_MIN_ACCEPTING_S, _MAX_ACCEPTING_S = 0.01, 0.25
_RESTORE_S = 5.0
_read_buffer = memoryview(bytearray(1 << 18))


class TlsRejected(OSError):
    """TLS failed, and not merely as the peer hung up. Its text is the reason."""


def _credentials(sock: socket.socket) -> tuple[int, int] | None:
    if sys.platform != "linux":
        return None
    return struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[:2]


def peer_is_us(sock: socket.socket) -> bool:
    """Elsewhere than on Linux, the modes of the socket's directory must do."""
    credentials = _credentials(sock)
    return credentials is None or credentials[1] == os.geteuid()


def peer_pid(sock: socket.socket) -> int | None:
    credentials = _credentials(sock)
    return credentials[0] if credentials else None


def has_hung_up(sock: socket.socket) -> bool:
    """Even if what it sent is yet to be read. Only Linux can tell."""
    if sys.platform != "linux":
        return False
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    return bool(poll.poll(0))


@contextmanager
def short_path(path: str) -> Iterator[bytes]:
    """A socket's path has room for about 100 bytes. On Linux, any directory has a short name."""
    if len(os.fsencode(path)) < 100:
        yield os.fsencode(path)
        return
    fd = os.open(os.path.dirname(path), os.O_RDONLY)
    try:
        yield os.fsencode(f"/proc/self/fd/{fd}/{os.path.basename(path)}")
    finally:
        os.close(fd)


def connect_when_present(sock: socket.socket, path: str, is_alive: Callable[[], bool]) -> None:
    """Its listener makes a socket again that a cleaner has removed, so that is waited for."""
    deadline = time.monotonic() + _RESTORE_S
    while True:
        try:
            with short_path(path) as short:
                return sock.connect(short)
        except (FileNotFoundError, ConnectionRefusedError):
            if not is_alive() or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


def serve(loop: Loop, listener: socket.socket, take: OnAccept, on_short: OnShort) -> None:
    """While there is no room, callers stay in the backlog. `on_short` may close a connection."""

    paused_at = math.inf  # when it last left callers waiting

    def accept() -> None:
        nonlocal paused_at
        now = time.monotonic()
        deadline = now + min(max(now - paused_at, _MIN_ACCEPTING_S), _MAX_ACCEPTING_S)
        paused_at, goes_on = math.inf, accept_one(is_first=True)
        while goes_on:
            if (now := time.monotonic()) > deadline:
                paused_at = now
                return
            goes_on = accept_one(is_first=False)

    def accept_one(*, is_first: bool) -> bool:
        """Returns whether to try for another. Only the first is known to be there."""
        with suppress(OSError):
            shortage.renew_spares()
        try:
            sock = listener.accept()[0]
        except (BlockingIOError, ConnectionError):
            return False
        except OSError as error:
            if not is_first:
                return False
            on_short(error)
            try:
                shortage.use_spare(error, keep_half=True)
                sock = listener.accept()[0]
            except OSError:
                loop.watch(listener.fileno(), None)
                Timer(loop).set(_ACCEPT_GAP_S, resume)
                return False
        take(sock)
        return listener.fileno() >= 0

    def resume() -> None:
        if listener.fileno() >= 0:
            loop.watch(listener.fileno(), accept)

    listener.setblocking(False)
    resume()


class UnixListener:
    """A socket in a run directory, from which a cleaner may remove it."""

    def __init__(self, path: str, loop: Loop, take: OnAccept, on_short: OnShort) -> None:
        self._path = path
        self._loop = loop
        self._handlers = take, on_short
        self._socket: socket.socket | None = None

    def ensure(self) -> None:
        """Listens, unless it does so already. Raises OSError."""
        if self._socket and os.path.exists(self._path):
            return
        if self._socket:
            self._loop.watch(self._socket.fileno(), None)
            self._socket.close()
        self._socket, listener = None, shortage.retry(socket.socket, socket.AF_UNIX)
        try:
            with short_path(self._path) as path:
                shortage.retry(listener.bind, path)
            listener.listen(BACKLOG)
        except OSError:
            listener.close()
            raise
        self._socket = listener
        serve(self._loop, listener, *self._handlers)


class ByteStream:
    """`ended` is called once, unless we close."""

    def __init__(self, loop: Loop, sock: socket.socket, received: Sink, ended: Callback) -> None:
        sock.setblocking(False)
        self._loop = loop
        self._socket = sock
        self._received = received
        self._ended = ended
        self._incoming = bytearray()
        self._outgoing = bytearray()
        self._waits_to_write = False
        self.closed = False
        self.error: Exception | None = None
        loop.watch(sock.fileno(), self._read)

    @property
    def backlog(self) -> int:
        return len(self._outgoing)

    def write(self, data: bytes) -> None:
        self._outgoing += data
        self._loop.soon(self.flush)

    def flush(self) -> None:
        if self.closed:
            return
        try:
            del self._outgoing[: self._socket.send(self._outgoing)]
        except OSError as error:
            if not shortage.is_shortage(error):  # a full socket counts as one
                self._outgoing.clear()  # the reading side reports the end, after the last bytes
        if self._waits_to_write != bool(self._outgoing):
            self._waits_to_write = not self._waits_to_write
            writable = self.flush if self._waits_to_write else None
            self._loop.watch(self._socket.fileno(), self._read, writable)

    def stop_writing(self) -> None:
        """The peer reads the end, and may still write."""
        self._outgoing.clear()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def drain(self) -> None:
        """Reads all that has arrived. For a peer that is known to write no more."""
        while self._read():
            pass

    def read_now(self) -> None:
        """Ahead of the loop's next turn."""
        self._read()

    def _read(self) -> bool:
        if self.closed:
            return False
        try:
            size = self._socket.recv_into(_read_buffer)
        except OSError as error:
            if shortage.is_shortage(error):  # an empty socket counts as one
                return False
            self.error, size = error, 0
        if size:
            self._incoming += _read_buffer[:size]
            self._received(self._incoming)
        else:
            self.close()
            self._ended()
        return size > 0

    def finish(self, worth_waiting: Callable[[], bool]) -> bool:
        """Writes what is left, once the loop has stopped. Returns False if the peer is gone."""
        while not self.closed and self._outgoing and worth_waiting():
            with selectors.PollSelector() as selector:
                selector.register(self._socket, selectors.EVENT_WRITE)
                selector.select(0.1)
            self.flush()
        return not self.closed and worth_waiting()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.watch(self._socket.fileno(), None)
            self._socket.close()
