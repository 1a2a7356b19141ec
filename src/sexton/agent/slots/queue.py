"""The attempts that one slot has been given, in order, and the pipe from which it claims them."""

import os
from collections import deque
from contextlib import suppress

from sexton.contain import shortage
from sexton.contain.channel import CLAIM_BYTES, Frame, pack
from sexton.protocol.agent import Assign
from sexton.wire.stream import ByteStream


class SlotQueue:
    def __init__(self) -> None:
        self.attempts: deque[Assign] = deque()
        self._unsent: list[tuple[int, bytes]] = []  # the last so many of the attempts
        self._fds: list[int] = []

    def open(self) -> int:
        """Returns the end from which attempts are claimed."""
        self._fds += os.pipe()
        os.set_blocking(self._fds[0], False)
        return self._fds[0]

    def add(self, assign: Assign, frame: Frame) -> None:
        self.attempts.append(assign)
        self._unsent.append((assign.attempt, pack(frame)))

    def send(self, stream: ByteStream) -> None:
        if self._unsent:
            # A lane's ids fit the smallest pipe, so this neither blocks nor splits.
            ids = [attempt.to_bytes(CLAIM_BYTES) for attempt, _ in self._unsent]
            shortage.retry(os.write, self._fds[1], b"".join(ids))
            stream.write(b"".join([frame for _, frame in self._unsent]))
            self._unsent.clear()

    def take_back(self, keep: int = 0) -> list[Assign]:
        """Removes those that have not begun. `keep` spares some, while none has been sent."""
        count = len(self._unsent) - keep
        del self._unsent[keep:]
        if self._fds:
            with suppress(BlockingIOError):
                count += len(os.read(self._fds[0], 1 << 16)) // CLAIM_BYTES
        return [self.attempts.pop() for _ in range(count)][::-1]

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
