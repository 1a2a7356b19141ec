"""Messages over a stream, once the two sides have greeted each other."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from sexton.model.jobs import ArrayRecord
from sexton.wire import frames, greetings
from sexton.wire.loop import Callback
from sexton.wire.stream import ByteStream, Sink

_FINISH_S = 5.0


class Peer(Protocol):
    @property
    def backlog(self) -> int: ...

    def send(self, messages: Sequence[ArrayRecord]) -> None: ...

    def close(self) -> None: ...

    def finish(self) -> None:
        """Writes what is left, for a while, once the loop has stopped."""


Deliver = Callable[[list[Any]], None]
# What a connection's messages may be, who takes them, and who learns of its end.
Handlers = tuple[Any, Deliver, Callback]
# Makes a ByteStream, given its `received` and `ended`.
StreamOpener = Callable[[Sink, Callback], ByteStream]


class MessageStream:
    """`greeted` gets the other side's role. `failed` learns of an earlier end, or bad frame."""

    def __init__(
        self,
        open_stream: StreamOpener,
        role: str,
        greeted: Callable[["MessageStream", str], Handlers],
        failed: Callable[[Exception | None], None],
    ) -> None:
        self._greeted = greeted
        self._failed = failed
        self._decoder: frames.Decoder[Any] | None = None
        self.stream = open_stream(self._received, self._on_end)
        self.stream.write(greetings.line(role))

    @property
    def backlog(self) -> int:
        return self.stream.backlog

    def _on_end(self) -> None:
        if self._decoder:
            self._ended()
        else:
            self._failed(self.stream.error)

    def _received(self, buffer: bytearray) -> None:
        try:
            if self._decoder is None:
                if (role := greetings.take(buffer)) is None:
                    return
                kinds, self._deliver, self._ended = self._greeted(self, role)
                self._decoder = frames.Decoder(kinds)
            messages = self._decoder.take(buffer)
        except frames.BadFrame as error:
            self.close()
            self._failed(error)
            if self._decoder:
                self._ended()
        else:
            if messages:
                self._deliver(messages)

    def send(self, messages: Sequence[ArrayRecord]) -> None:
        self.stream.write(frames.encode(messages))

    def close(self) -> None:
        self.stream.flush()
        self.stream.close()

    def finish(self) -> None:
        deadline = time.monotonic() + _FINISH_S
        self.stream.finish(lambda: time.monotonic() < deadline)


class Direct:
    """One direction between a controller and an agent that share a process."""

    backlog = 0

    def __init__(self, soon: Callable[[Callback], None], deliver: Deliver) -> None:
        self._soon = soon
        self._queue: list[Any] = []
        self._deliver = deliver

    def send(self, messages: Sequence[ArrayRecord]) -> None:
        self._queue += messages
        self._soon(self._flush)

    def _flush(self) -> None:
        messages, self._queue = self._queue, []
        self._deliver(messages)

    def close(self) -> None:
        pass

    finish = close
