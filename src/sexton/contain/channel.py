"""How an agent talks to its keepers and workers: frames of marshalled tuples, and tickets.

Jobs are sent ahead of need, so the receiver must claim each before it begins. The agent puts a
ticket for every job into a pipe. The receiver claims a job by reading its ticket, and the agent
takes back whatever has not begun by emptying the pipe. The kernel gives each ticket to exactly one
of them, and neither ever waits for the other.
"""

import marshal
import os
from typing import Any, NamedTuple

Frame = tuple[Any, ...]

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
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, memoryview(data)[written:])


class Channel:
    """The keeper's or worker's end. It blocks."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._buffer = bytearray()

    def send(self, *frame: object) -> None:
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
    """The claiming end of a ticket pipe. Tickets rise, and each is written before its job is."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._held = 0

    def claim(self, ticket: int) -> bool:
        if self._held < ticket:
            try:
                self._held = int.from_bytes(os.read(self.fd, CLAIM_BYTES))
            except BlockingIOError:
                return False
        # A later ticket means that this job was taken back. It is kept for its own job.
        return self._held == ticket


class WorkerSetup(NamedTuple):
    """The first frame that a worker gets."""

    env: dict[bytes, bytes]
    cwd: bytes
    path: list[bytes]
    argv: list[bytes]
    initializer: bytes | tuple[str, int] | None
    preload: tuple[str, ...]
    authkey: bytes
    max_tasks: int | None
    memory: int
    logs: tuple[str, str] | None
    # An agent that was started before an upgrade sends none of the rest.
    number: int = 0  # of the worker on its node
    remains: str | None = None  # the file for what the worker cannot send once it has crashed
    settings: bytes | tuple[str, int] | None = None
    sources: bytes | tuple[str, int] | None = None
    imports_script: bool = False
    private: bool = False
    durable: bool = True
    is_retry: bool = False
    is_remote: bool = False
    workers: int = 0


# A worker's `remains` begin with the unfinished line of its stdout, behind two bytes of length.
# A stack may follow from this offset on, after a crash or a SIGURG.
STACK_OFFSET = 4096
