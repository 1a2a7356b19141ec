"""How an agent talks to its keepers and workers: frames of marshalled tuples, and a claim pipe.

Attempts are sent ahead of need, so the receiver must claim each before it begins. The agent writes
the id of every attempt to a pipe. The receiver claims one by reading its id, and the agent takes
back whatever has not begun by emptying the pipe. The kernel gives each id to exactly one of them,
and neither ever waits for the other.
"""

import marshal
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sexton.contain import shortage

Frame = tuple[Any, ...]
# The bytes themselves, or the name and size of a file in the directory of large values.
Payload = bytes | tuple[str, int]

# A fork server gets its agent's requests on this descriptor, each padded to this size.
FORK_SERVER_FD = 3
FORK_REQUEST_BYTES = 64
CLAIM_BYTES = 8
_MARSHAL_VERSION = 4
_READ_BYTES = 1 << 16


def pack(frame: Frame) -> bytes:
    body = marshal.dumps(frame, _MARSHAL_VERSION)
    return len(body).to_bytes(4) + body


def unpack(buffer: bytearray) -> list[Frame]:
    """Removes the complete frames from the buffer."""
    frames = []
    start, size = 0, len(buffer)
    while size - start >= 4:
        end = start + 4 + int.from_bytes(buffer[start : start + 4])
        if end > size:
            break
        frames.append(marshal.loads(buffer[start + 4 : end]))
        start = end
    del buffer[:start]
    return frames


def write_all(fd: int, data: bytes | memoryview) -> None:
    try:
        written = os.write(fd, data)
    except OSError as error:
        if not shortage.is_shortage(error):
            raise
        written = 0
    while written < len(data):
        written += shortage.retry(os.write, fd, memoryview(data)[written:])


class Channel:
    """The keeper's or worker's end. It blocks."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._buffer = bytearray()

    def send(self, frame: Frame) -> None:
        try:
            write_all(self.fd, pack(frame))
        except ConnectionError:
            return  # the agent is gone, which the next read shows

    def receive(self) -> list[Frame] | None:
        """The frames that one read completes, or None once the agent's end is closed."""
        try:
            data = os.read(self.fd, _READ_BYTES)
        except ConnectionError:
            return None
        self._buffer += data
        return unpack(self._buffer) if data else None


class ClaimPipe:
    """The claiming end. Ids rise, and each is written before its attempt is sent."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._last_read = 0

    def claim(self, attempt: int) -> bool:
        if self._last_read < attempt:
            try:
                self._last_read = int.from_bytes(os.read(self.fd, CLAIM_BYTES))
            except BlockingIOError:
                return False
        # A later id means that this attempt was taken back. It is kept for its own attempt.
        return self._last_read == attempt

    def claim_each(self, attempts: range) -> Iterator[int]:
        """Yields the first, which is claimed, and then each of the others that it can claim."""
        yield attempts.start
        fd, read, number = self.fd, os.read, int.from_bytes
        with suppress(BlockingIOError):
            for attempt in attempts[1:]:
                if (found := number(read(fd, CLAIM_BYTES))) != attempt:
                    self._last_read = found
                    return
                yield attempt
