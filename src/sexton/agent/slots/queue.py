"""The attempts that one slot has been given, in order, and the pipe from which it claims them."""

import fcntl
import os
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from msgspec import structs

from sexton.agent.attempts import Split
from sexton.contain import shortage
from sexton.contain.channel import CLAIM_BYTES, Frame, pack
from sexton.model.tasks import CallRange
from sexton.protocol.agent import Assign
from sexton.wire.stream import ByteStream

_SMALLEST_PIPE_BYTES = 4096


def _room_in(pipe: int) -> int:
    """How many ids it takes when it is empty."""
    size = _SMALLEST_PIPE_BYTES
    with suppress(AttributeError, OSError):
        size = fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)
    return size // CLAIM_BYTES


class SlotQueue:
    def __init__(self, on_split: Callable[[Split], None]) -> None:
        self._on_split = on_split
        self.room = _SMALLEST_PIPE_BYTES // CLAIM_BYTES  # no range in it may be longer
        self.attempts: deque[Assign] = deque()
        self._unsent: list[tuple[range, bytes]] = []  # the last so many of the attempts
        self._fds: list[int] = []

    def open(self) -> int:
        """Returns the end from which attempts are claimed."""
        self._fds += os.pipe()
        os.set_blocking(self._fds[0], False)
        self.room = _room_in(self._fds[1])
        return self._fds[0]

    def add(self, assign: Assign, frame: Frame) -> None:
        self.attempts.append(assign)
        self._unsent.append((range(assign.attempt, assign.attempt + assign.count), pack(frame)))

    def send(self, stream: ByteStream) -> None:
        """As many as the pipe has room for. Linux may leave half of each of its pages unused."""
        if not self._unsent:
            return
        sent = len(self.attempts) - len(self._unsent)
        room = self.room // 2 - sum(each.count for each in islice(self.attempts, sent))
        ids, frames = list[int](), list[bytes]()
        for own, frame in self._unsent:
            if len(ids) + len(own) > room and (sent or ids):
                break
            ids += own
            frames.append(frame)
        if frames:
            shortage.retry(os.write, self._fds[1], struct.pack(f">{len(ids)}Q", *ids))
            stream.write(b"".join(frames))
            stream.flush()
            del self._unsent[: len(frames)]

    def halves(self, whole: Assign, count: int) -> tuple[Assign, Assign]:
        """Splits a range after so many calls, and says so."""
        calls = whole.task
        assert type(calls) is CallRange
        first = structs.replace(whole, task=calls.part(0, count))
        rest = structs.replace(whole, task=calls.part(count, whole.count))
        rest.attempt, rest.job = whole.attempt + count, whole.job + count
        self._on_split(Split(first, rest))
        return first, rest

    def split_first(self, count: int) -> None:
        """Leaves no more than so many calls in the first attempt, which has been sent."""
        if self.attempts[0].count > count:
            self.attempts.extendleft(reversed(self.halves(self.attempts.popleft(), count)))

    def take_back(self, keep: int = 0) -> list[Assign]:
        """Removes those that have not begun. `keep` spares some, while none has been sent.

        If the last to be claimed is a call of a range, it becomes an attempt of its own.
        """
        attempts, unclaimed = self.attempts, 0
        taken = [attempts.pop() for _ in self._unsent[keep:]]
        del self._unsent[keep:]
        if self._fds:
            with suppress(BlockingIOError):
                unclaimed = len(os.read(self._fds[0], 1 << 16)) // CLAIM_BYTES
        while unclaimed:
            if attempts[-1].count > unclaimed:
                self._split_last(unclaimed)
            taken.append(attempts.pop())
            unclaimed -= taken[-1].count
        if attempts and attempts[-1].count > 1 and not self._unsent:
            self._split_last(1)
        return taken[::-1]

    def _split_last(self, count: int) -> None:
        whole = self.attempts.pop()
        self.attempts.extend(self.halves(whole, whole.count - count))

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
