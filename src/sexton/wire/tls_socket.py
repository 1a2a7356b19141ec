"""A client's end of TLS: a blocking socket that takes a long silence for a broken connection.

The controller sends heartbeats, so silence means a cut network, or a machine that is down or
frozen. `ssl.SSLSocket` would not do, as one thread reads here while another writes.
"""

import fcntl
import select
import socket
import ssl
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from sexton.wire.stream import TlsRejected

SILENCE_S = 15.0
CONNECT_TIMEOUT_S = 8.0
# The next address is tried once the last has been silent for this long.
_HEAD_START_S = 0.25
_PIECE_BYTES = 1 << 18
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class TlsSocket(socket.socket):
    """Only `recv` and `sendall` carry data. They raise ConnectionError, or the set timeout's."""

    def __init__(self, connected: socket.socket, context: ssl.SSLContext) -> None:
        with connected:  # if the client closed its stdin or stdout, it may have their number
            super().__init__(fileno=fcntl.fcntl(connected, fcntl.F_DUPFD_CLOEXEC, 3))
        super().settimeout(0)
        self._timeout_s: float | None = None
        self._in, self._out = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._in, self._out)
        self._lock = threading.Lock()  # for those three, and never held while waiting
        self._early = b""

    def settimeout(self, value: float | None) -> None:
        self._timeout_s = value

    def handshake(self) -> None:
        """In TLS 1.3 only the server's first words show that it took our key, so they count."""
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while not self._early:
                try:
                    self._early = self._tls.read(_PIECE_BYTES)
                except ssl.SSLWantReadError:
                    self._send_raw(self._out.read())
                    if not (data := self._recv_raw(_PIECE_BYTES)):
                        raise ConnectionResetError("it closed the connection") from None
                    self._in.write(data)
                else:
                    if not self._early:
                        raise ConnectionResetError("it closed the connection")
        except ssl.SSLError as error:
            raise TlsRejected(error.reason or error) from None

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        """It keeps nothing back, so `poll` tells the truth, and it may return more than `size`."""
        pieces, self._early = [self._early] * bool(self._early), b""
        while True:
            with self._lock:
                try:
                    while self._in.pending and (piece := self._tls.read(1 << 14)):
                        pieces.append(piece)
                except ssl.SSLWantReadError:
                    pass
                except ssl.SSLError as error:
                    raise self._broken(str(error)) from None
            if pieces or not (data := self._recv_raw(size)):
                return b"".join(pieces)
            with self._lock:
                self._in.write(data)

    def sendall(self, data: Any, flags: int = 0, /) -> None:
        view = memoryview(data)
        for at in range(0, len(view), _PIECE_BYTES):
            with self._lock:
                self._tls.write(view[at : at + _PIECE_BYTES])
                encrypted = self._out.read()
            self._send_raw(encrypted)

    def _recv_raw(self, size: int) -> bytes:
        while True:
            self._wait(select.POLLIN)
            try:
                return super().recv(size)
            except BlockingIOError:
                pass
            except OSError as error:
                raise self._broken(error.strerror) from None

    def _send_raw(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[super().send(rest, _NO_SIGNAL) :]
            except BlockingIOError:
                self._wait(select.POLLOUT)
            except OSError as error:
                raise self._broken(error.strerror) from None

    def _wait(self, event: int) -> None:
        if self.fileno() < 0:
            raise ConnectionAbortedError("the connection was closed")
        poll, timeout_s = select.poll(), self._timeout_s
        poll.register(self, event)
        if timeout_s is not None and timeout_s < SILENCE_S:
            if not poll.poll(timeout_s * 1000):
                raise TimeoutError("it does not answer")
        elif not poll.poll(SILENCE_S * 1000):
            raise self._broken(f"it was silent for {SILENCE_S:g} s")

    def _broken(self, why: str | None) -> ConnectionError:
        with suppress(OSError):  # so that the thread for the other direction stops too
            self.shutdown(socket.SHUT_RDWR)
        return ConnectionResetError(why)


def _connect(host: str, port: int, context: ssl.SSLContext) -> TlsSocket:
    sock = TlsSocket(socket.create_connection((host, port), CONNECT_TIMEOUT_S), context)
    try:
        sock.settimeout(CONNECT_TIMEOUT_S)
        sock.handshake()
    except BaseException:
        sock.close()
        raise
    sock.settimeout(None)
    return sock


def connect(
    hosts: list[str], port: int, context: ssl.SSLContext
) -> tuple[str, TlsSocket] | dict[str, Exception]:
    """Returns the first host that proves to be the service, or else what went wrong with each.

    They are tried side by side, as a cluster's private addresses often swallow packets.
    """
    results: SimpleQueue[tuple[str, TlsSocket | Exception]] = SimpleQueue()
    lock, is_over = threading.Lock(), threading.Event()

    def attempt(host: str) -> None:
        try:
            sock = _connect(host, port, context)
        except (OSError, UnicodeError) as error:
            results.put((host, error))
            return
        with lock:
            if is_over.is_set():
                sock.close()
            else:
                results.put((host, sock))

    untried, causes = list(dict.fromkeys(hosts)), dict[str, Exception]()
    deadline = 0.0
    try:
        while untried or (causes.keys() != set(hosts) and time.monotonic() < deadline):
            if untried:
                host, deadline = untried.pop(0), time.monotonic() + CONNECT_TIMEOUT_S
                try:
                    threading.Thread(target=attempt, args=[host], daemon=True).start()
                except RuntimeError:  # no thread is to be had, as while the interpreter exits
                    attempt(host)
            with suppress(Empty):
                host, result = results.get(timeout=_HEAD_START_S)
                if isinstance(result, TlsSocket):
                    return host, result
                causes[host] = result
        return {host: causes.get(host) or TimeoutError() for host in hosts}
    finally:
        with lock:
            is_over.set()
        while not results.empty():
            if isinstance(late := results.get()[1], TlsSocket):
                late.close()
