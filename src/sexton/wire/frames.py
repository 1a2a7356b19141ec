"""A frame is a length in four bytes, then a list of messages in MessagePack."""

from collections.abc import Sequence
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec

from sexton.model.jobs import ArrayRecord

MAX_FRAME = 16 << 20

Message = TypeVar("Message")


class BadFrame(Exception):
    """Nothing more from this connection can be trusted."""


def encode(messages: Sequence[ArrayRecord]) -> bytes:
    body = msgspec.msgpack.encode(messages)
    if len(body) <= MAX_FRAME:
        return len(body).to_bytes(4) + body
    assert len(messages) > 1, "every message is bounded where it is made"
    half = len(messages) // 2
    return encode(messages[:half]) + encode(messages[half:])


@cache
def _decoder(kinds: Any) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(list[kinds])


class Decoder(Generic[Message]):
    def __init__(self, kinds: Any) -> None:
        self._decoder = _decoder(kinds)

    def take(self, buffer: bytearray) -> list[Message]:
        """Removes the complete frames from the buffer, and returns their messages."""
        messages: list[Message] = []
        while len(buffer) >= 4:
            size = int.from_bytes(buffer[:4])
            if size > MAX_FRAME:
                raise BadFrame(f"a frame of {size:,} bytes is past the limit of {MAX_FRAME:,}")
            if len(buffer) < 4 + size:
                break
            try:
                messages += self._decoder.decode(buffer[4 : 4 + size])
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise BadFrame(str(error)) from None
            del buffer[: 4 + size]
        return messages
