"""Takes down a controller of any protocol, older or newer.

It is greeted in its own protocol, and sent two messages that no protocol may change: `Hello`, and
a `Request` for `Down`. Nor may `ShuttingDown` change. They are spelt out here, apart from the
structs, so that a change to those fails a test.
"""

import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from sexton.client.transports import base
from sexton.store.state_dir import NoService, StateDirectory
from sexton.wire import frames, greetings

_HELLO, _REQUEST, _DOWN, _SHUTTING_DOWN = 5, 7, 12, 17


def ask_down(
    directory: StateDirectory, protocol: int, timeout_s: float, deadline: float
) -> str | None:
    """Returns once the controller hangs up: what may still be running, or None if it did not say.

    Raises TimeoutError at the deadline.
    """
    hello = [_HELLO, base.new_owner(), 0, None]
    body = msgspec.msgpack.encode([hello, [_REQUEST, 1, [_DOWN, float(timeout_s)]]])
    greeting = f"sexton {protocol} {greetings.VERSION} client\n".encode()
    unfinished = None
    with suppress(NoService, ConnectionError, frames.BadFrame), directory.dial() as sock:
        base.send_all(sock, greeting + len(body).to_bytes(4) + body)
        for message in _messages(sock, deadline):
            match message:
                case [tag, str(text), *_] if tag == _SHUTTING_DOWN:
                    unfinished = text
    return unfinished


def _messages(sock: socket.socket, deadline: float) -> Iterator[Any]:
    decoder, buffer, greeted = frames.Decoder[Any](Any), bytearray(), False
    while True:
        sock.settimeout(max(0.2, deadline - time.monotonic()))
        if not (data := sock.recv(1 << 16)):
            return
        buffer += data
        if not greeted and (end := buffer.find(b"\n")) >= 0:
            del buffer[: end + 1]
            greeted = True
        if greeted:
            yield from decoder.take(buffer)
