"""A frame is a length in four bytes, then a list of messages in MessagePack.

A list that is too long for a frame is halved. One message that is too long, such as the end of a
job with the output of many ranks, goes on in further frames.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec

from sexton.model.jobs import ArrayRecord

MAX_FRAME = 16 << 20
# Three times what the most ranks can write in line, and ten times the ids of the most live jobs.
MAX_MESSAGE = 1 << 30
_CONTINUED = (1 << 31 | MAX_FRAME).to_bytes(4)  # the length of a full frame, whose message goes on

Message = TypeVar("Message")


class BadFrame(Exception):
    """Nothing more from this connection can be trusted."""


def encode(messages: Sequence[ArrayRecord]) -> bytes:
    body = msgspec.msgpack.encode(messages)
    if len(body) <= MAX_FRAME:
        return len(body).to_bytes(4) + body
    if len(messages) == 1:
        view = memoryview(body)
        *full, last = (view[at : at + MAX_FRAME] for at in range(0, len(body), MAX_FRAME))
        pieces = [piece for each in full for piece in (_CONTINUED, each)]
        return b"".join([*pieces, len(last).to_bytes(4), last])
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
                body, end = _continued(buffer)
            else:
                end = 4 + size
                body = buffer[4:end] if len(buffer) >= end else None
            if body is None:
                break
            try:
                messages += self._decoder.decode(body)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise BadFrame(str(error)) from None
            del buffer[:end]
        return messages


def _continued(buffer: bytearray) -> tuple[bytearray | None, int]:
    """The message of the first frames, once all of them are there, and where they end."""
    step, last = 4 + MAX_FRAME, 0
    while buffer.startswith(_CONTINUED, last):
        last += step
    if last >= MAX_MESSAGE:
        raise BadFrame(f"a message is past the limit of {MAX_MESSAGE:,} bytes")
    size = int.from_bytes(buffer[last : last + 4]) if len(buffer) >= last + 4 else 0
    if size > MAX_FRAME:
        raise BadFrame(f"a frame of {size:,} bytes is past the limit of {MAX_FRAME:,}")
    end = last + 4 + size
    if len(buffer) < end:
        return None, end
    body = bytearray()
    for at in range(0, end, step):
        body += buffer[at + 4 : min(at + step, end)]
    return body, end
