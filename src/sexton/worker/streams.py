"""Runs the generator of a stream. It goes on only once its reader has the last value, and has room.

So no value is lost, however the job or the controller ends. Journals hold pickles that name `run`.
"""

import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import closing, suppress
from typing import Any

from sexton.model.jobs import ArrayRecord
from sexton.protocol import client as cp
from sexton.wire import frames, greetings
from sexton.wire.stream import connect_when_present
from sexton.worker import current
from sexton.worker.coroutines import Awaiter
from sexton.worker.job_arguments import StreamEnd
from sexton.worker.outcomes import pickle_in_band

_PIECE_BYTES = 1 << 20
_RETRY_S = 0.1
# How long it waits for a reader that has left, and may be connecting again.
_READER_TIMEOUT_S = 30.0


class _Link:
    """To the controller, through the agent, as a job that submits jobs has it."""

    def __init__(self, running: current.Running) -> None:
        self._path, self._attempt = running.agent_socket, running.attempt
        self._owner = int.from_bytes(os.urandom(7))
        self._socket: socket.socket | None = None
        self._buffer = bytearray()
        self._decoder = frames.Decoder[cp.ToClient](cp.ToClient)
        self._has_greeted = False
        self._unconfirmed = 0

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket, self._has_greeted = None, False
        self._buffer.clear()

    def ask(self, query: cp.Query, *before: ArrayRecord) -> Any:
        """It asks again on each new connection."""
        while True:
            with suppress(OSError):
                return self._ask([*before, cp.Request(1, query)])
            self.close()
            time.sleep(_RETRY_S)

    def _ask(self, messages: list[ArrayRecord]) -> Any:
        if not (sock := self._socket):
            sock = self._socket = socket.socket(socket.AF_UNIX)
            connect_when_present(sock, self._path, lambda: True)  # a job ends with its agent
            sock.settimeout(None)
            greeting = greetings.line("client")
            sock.sendall(b"%s%d\n%s" % (greeting, self._attempt, greeting))
            messages.insert(0, cp.Hello(self._owner))
        sock.sendall(frames.encode([*messages, cp.Received(self._unconfirmed)]))
        self._unconfirmed = 0
        while data := sock.recv(1 << 16):
            self._unconfirmed += len(data)
            self._buffer += data
            self._has_greeted = self._has_greeted or bool(greetings.take(self._buffer))
            for message in self._decoder.take(self._buffer) if self._has_greeted else ():
                if type(message) is cp.Response and message.error:
                    raise ConnectionError(message.error)  # the journal cannot be written for now
                if type(message) is cp.Response:
                    return message.value
        raise ConnectionError


class _Sender:
    def __init__(self, link: _Link, keeps_all: bool) -> None:
        self._link = link
        self._keeps_all = keeps_all
        self._pieces: dict[int, cp.Yield] = {}
        self._made = self._wanted = 0
        self.pickles: list[bytes] = []

    def send(self, value: object) -> bool:
        """Returns False if the reader has closed the stream."""
        data = pickle_in_band(value)
        if self._keeps_all:
            self.pickles.append(data)
        else:
            self._pieces.clear()
        for at in range(0, len(data), _PIECE_BYTES):
            is_last = at + _PIECE_BYTES >= len(data)
            self._pieces[self._made] = cp.Yield(self._made, data[at : at + _PIECE_BYTES], is_last)
            self._made += 1
        has_room = True
        while self._wanted < self._made or not has_room:
            answer = self._ask(self._pieces[self._wanted]) if has_room else self._await_room()
            if answer is None:  # a later reader asks for what it lacks
                self._wanted = self._made
                break
            if answer[0] is None:
                return False
            self._wanted, has_room = answer
        return True

    def _ask(self, piece: cp.Yield, *before: ArrayRecord) -> Any:
        deadline = time.monotonic() + _READER_TIMEOUT_S
        while (answer := self._link.ask(piece, *before)) is None and not self._keeps_all:
            if time.monotonic() > deadline:
                raise BrokenPipeError("the stream's reader has left; with a key it would go on")
            time.sleep(_RETRY_S)
        return answer

    def _await_room(self) -> Any:
        """Meanwhile it lends its CPUs, as the reader may be waiting for another job."""
        answer = self._ask(cp.Yield(self._wanted, None), cp.Lend(True))
        self._link.ask(cp.AwaitCpus(), cp.Lend(False))
        return answer


def values_of(source: Any) -> Generator[Any, None, Any]:
    """Of any iterable, synchronous or not. It returns what a generator does."""
    with closing(Awaiter()) as awaiter:
        source = awaiter.finish(source)
        if not hasattr(source, "__aiter__"):
            return (yield from source)
        iterator: AsyncIterator[Any] = aiter(source)
        try:
            with suppress(StopAsyncIteration):
                while True:
                    yield awaiter.run(anext(iterator))
        finally:
            if close := getattr(iterator, "aclose", None):
                awaiter.run(close())
    return None


def run(function: Callable[..., Any], keeps_all: bool, /, *args: Any, **kwargs: Any) -> StreamEnd:
    running = current.get()
    assert running
    values = values_of(function(*args, **kwargs))
    with closing(_Link(running)) as link, closing(values):
        sender = _Sender(link, keeps_all)
        while True:
            try:
                value = next(values)
            except StopIteration as stop:
                return StreamEnd(stop.value, False, sender.pickles)
            if not sender.send(value):
                return StreamEnd(None, True, sender.pickles)
