"""A Stream: the values of a generator that runs as a job."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self, TypeVar

from sexton.client.errors import JobError
from sexton.client.job import Job
from sexton.protocol import client as cp
from sexton.worker.cancelled import Cancelled

T = TypeVar("T")

# The generator waits once so many values, or bytes, are unread.
_ROOM = 16, 16 << 20
# A pool that waits for its last jobs takes this much more, and then closes the stream.
_LAST_ROOM = 10_000, 256 << 20
_NO_ROOM = 0, 0
_POLL_S = 0.1


class StreamBuffer:
    """The values that have arrived and are unread. Its job's lock guards it."""

    def __init__(self, job: Job[Any], send: Callable[[cp.Pull], None], has_key: bool) -> None:
        self.unread: deque[bytes] = deque()
        self.received = 0  # values
        self.is_closed = False
        self._job, self._send, self._has_key = job, send, has_key
        self._pieces: list[bytes] = []  # of the next value
        self._wanted = self._unread_bytes = 0
        self._asked: int | None = None  # the index with which the generator waits for room
        self._room = _ROOM

    def _has_room(self) -> bool:
        return len(self.unread) < self._room[0] and self._unread_bytes < self._room[1]

    def on_piece(self, piece: cp.Yield) -> None:
        with self._job._condition:
            if piece.data is not None and piece.index == self._wanted and not self.is_closed:
                self._wanted += 1
                self._pieces.append(piece.data)
                if piece.ends_value:
                    self.add(b"".join(self._pieces))
                    self._pieces.clear()
            self._asked = piece.index if piece.data is None else None
            self._answer(piece.index)

    def add(self, pickled: bytes) -> None:
        self.unread.append(pickled)
        self.received += 1
        self._unread_bytes += len(pickled)
        self._job._condition.notify_all()

    def _answer(self, index: int) -> None:
        has_room = self._has_room()
        is_over = self.is_closed or (self._room != _ROOM and not has_room)
        if has_room or is_over:
            self._asked = None
        self._send(cp.Pull(self._job.id, index, None if is_over else self._wanted, has_room))

    def _go_on(self) -> None:
        if self._asked is not None:
            self._answer(self._asked)

    def take(self) -> bytes:
        pickled = self.unread.popleft()
        self._unread_bytes -= len(pickled)
        if 2 * len(self.unread) <= self._room[0]:
            self._go_on()
        return pickled

    def close(self) -> None:
        with self._job._condition:
            self.is_closed = True
            self.unread.clear()
            self._job._condition.notify_all()
            self._go_on()

    def on_last_wait(self, is_abandoned: bool) -> None:
        """Its pool is waiting for the job, so nobody may be reading.

        If its reader has failed or is exiting, a later run or another job may still need its end.
        """
        with self._job._condition:
            if is_abandoned and not (self._has_key or self._job._is_argument):
                self._room = _NO_ROOM
            elif self._room == _ROOM:
                self._room = _LAST_ROOM
            self._go_on()


class Stream(Iterator[T]):
    """Yields the values of a generator, in order. `async for` works too. See `Pool.stream`."""

    __module__ = "sexton"

    def __init__(self, job: Job[Any], buffer: StreamBuffer, pool: object) -> None:
        self._job, self._buffer = job, buffer
        self._pool = pool  # which would shut down if nobody held it
        weakref.finalize(self, buffer.close).atexit = False

    def __repr__(self) -> str:
        return f"<sexton.Stream of {self._job._title()}: {self._job.state}>"

    @property
    def job(self) -> Job[Any]:
        """The job that runs the generator. Its result is what the generator returns."""
        return self._job

    def _is_ready(self) -> bool:
        return bool(self._buffer.unread) or self._buffer.is_closed or self._job._is_over()

    def _wait(self, timeout_s: float | None) -> bool:
        def wait(timeout_s: float | None) -> bool:
            with self._job._condition:
                return self._job._condition.wait_for(self._is_ready, timeout_s)

        control = self._job._control
        return self._is_ready() or (control.wait(wait, timeout_s) if control else wait(timeout_s))

    def __next__(self) -> T:
        from sexton.wire import values  # a client of commands needs no pickler

        job, buffer = self._job, self._buffer
        while self._wait(None):
            with job._condition:
                pickled = buffer.take() if buffer.unread else None
            if pickled is not None:
                value: T = values.load(pickled, "", values.KEEP_OWN_CLASSES)
                return value
            if buffer.is_closed or (job._is_over() and not buffer.unread and not self._replay()):
                break
        raise StopIteration

    def _replay(self) -> bool:
        """Returns whether the job's result has values that did not come. Raises the job's error."""
        job, buffer = self._job, self._buffer
        try:
            job.result()
            if (end := job._stream_end) is None:
                raise JobError(f"{job._title()} has the stream's key, but is no stream")
            with job._condition:
                for pickled in end.pickles[buffer.received :]:
                    buffer.add(pickled)
            if end.was_closed and not buffer.unread:
                by = "an earlier reader of its key" if job._found else "the end of its pool"
                raise JobError(
                    f"{job._title()} was closed after {buffer.received:,} values, by {by}"
                )
        except BaseException:
            buffer.close()
            raise
        return bool(buffer.unread)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        import asyncio

        while not self._is_ready():
            await asyncio.to_thread(self._wait, _POLL_S)
        try:
            return next(self)
        except StopIteration:
            raise StopAsyncIteration from None

    def close(self) -> None:
        """Ends the generator at its next `yield`, and waits for that. The job is then `done`."""
        self._buffer.close()
        self._job._wait_for_end(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        if isinstance(exc_val, KeyboardInterrupt | Cancelled):
            self._job.cancel()
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, exc_type: object, exc_val: object, exc_tb: object) -> None:
        import asyncio

        await asyncio.to_thread(self.__exit__, exc_type, exc_val, exc_tb)
