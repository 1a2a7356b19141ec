"""A plain connection to a service, for the command line: one thing at a time, and no threads."""

import select
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from os import urandom
from typing import Any, TypeVar

from sexton.client.reused_keys import ReusedKeys
from sexton.contain.startup import say
from sexton.model.jobs import ArrayRecord, Context
from sexton.model.units import printable
from sexton.protocol import client as cp
from sexton.store.state_dir import NoService, StateDirectory, StateError
from sexton.wire import frames, greetings

__all__ = ["BlockingClient", "NoService", "StateDirectory", "StateError"]

T = TypeVar("T")

# How long a command that was cut off waits for the next controller.
_ABSENT_S = 10.0
_PROBE_S = 1.0


class OtherProtocol(StateError):
    def __init__(self, mismatch: greetings.Mismatch) -> None:
        super().__init__(str(mismatch))
        self.protocol = mismatch.protocol


class BlockingClient:
    """Raises StateError for all that is the user's to mend, and TimeoutError at its deadline."""

    def __init__(self, directory: StateDirectory, timeout_s: float | None = None) -> None:
        self.directory = directory
        self.deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self.patient = False  # it waits for a controller that died, however long that takes
        self.farewell: cp.ShuttingDown | None = None
        self._owner = int.from_bytes(urandom(7))
        self._serial = 0
        self._newest: int | None = None
        self._questions = count(1)
        self._reused_keys = ReusedKeys()
        self._connect()

    def _connect(self) -> None:
        self._socket = self.directory.dial()
        self._buffer = bytearray()
        self._inbox: deque[cp.ToClient] = deque()
        self._decoder = frames.Decoder[cp.ToClient](cp.ToClient)
        self._greeted = self._said_hello = False

    def close(self) -> None:
        self._socket.close()

    def _send(self, messages: Sequence[ArrayRecord]) -> None:
        hello, self._said_hello = not self._said_hello, True
        first = [cp.Hello(self._owner, self._serial, self._newest)] * hello
        data = greetings.line("client") * hello + frames.encode([*first, *messages])
        self._socket.settimeout(None)
        self._socket.sendall(data, getattr(socket, "MSG_NOSIGNAL", 0))

    def _next(self) -> cp.ToClient:
        while not self._inbox:
            # Even a deadline that has passed leaves time for an answer that is ready.
            self._socket.settimeout(self.deadline and max(0.2, self.deadline - time.monotonic()))
            if not (data := self._socket.recv(1 << 18)):
                raise ConnectionResetError
            self._buffer += data
            try:
                self._greeted = self._greeted or bool(greetings.take(self._buffer))
                self._inbox += self._decoder.take(self._buffer) if self._greeted else ()
            except greetings.Mismatch as error:
                raise OtherProtocol(error) from None
            except frames.BadFrame as error:
                address = self.directory.address()
                hint = f" (SIGTERM to pid {address.pid} takes the service down)" if address else ""
                raise StateError(f"{error}{hint}") from None
        message = self._inbox.popleft()
        if isinstance(message, cp.ShuttingDown):
            self.farewell = message
        elif isinstance(message, cp.HelloAccepted) and self._newest is None:
            self._newest = message.last_job
        elif isinstance(message, cp.Response) and not message.id:
            raise StateError(message.error)
        return message

    def _despite_crashes(self, exchange: Callable[[], T], *, once: bool = False) -> T:
        while True:
            try:
                return exchange()
            except ConnectionError:
                self._socket.close()
                if self.farewell:
                    raise NoService(f"the service in {self.directory.path} went down") from None
                if once:
                    raise StateError(greetings.IN_DOUBT) from None
                self._reconnect()

    def _reconnect(self) -> None:
        began = time.monotonic()
        while True:
            time.sleep(0.05)
            try:
                return self._connect()
            except NoService:
                gave_up = not self.patient and time.monotonic() > began + _ABSENT_S
                if gave_up or self.directory.address() is None:
                    raise
                if self.deadline and time.monotonic() > self.deadline:
                    raise TimeoutError from None

    def _is_silent(self) -> bool:
        if self._inbox or (self.deadline and self.deadline < time.monotonic() + _PROBE_S):
            return False
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return not poll.poll(_PROBE_S * 1000)

    def ask(self, query: cp.Query, *, once: bool = False, probe: cp.Query | None = None) -> Any:
        """`probe` is asked whenever all is silent, and an error in its answer ends the wait."""

        def exchange() -> cp.Response:
            number = next(self._questions)
            self._send([cp.Request(number, query)])
            while True:
                if probe and self._is_silent():
                    self._send([cp.Request(next(self._questions), probe)])
                message = self._next()
                if isinstance(message, cp.Response) and (
                    message.id == number or (message.id > number and message.error)
                ):
                    return message

        answer = self._despite_crashes(exchange, once=once or isinstance(query, cp.NEVER_RESENT))
        if answer.error:
            raise StateError(answer.error)
        return answer.value

    def jobs(self, selection: cp.Selection) -> Iterator[dict[str, Any]]:
        after = 0
        while page := self.ask(cp.ListJobs(selection, after)):
            yield from page
            after = page[-1]["id"]

    def submit(self, context: Context, submits: list[cp.Submit]) -> list[int | str]:
        """For each, its id once it is in the journal, or why it was refused.

        A key that finds a job with another command gets a line on stderr.
        """
        verdicts: list[int | str] = []

        def exchange() -> None:
            while self._newest is None:
                self._send([cp.UseContext(context)])
                self._next()
            self._send([cp.UseContext(context), *submits[len(verdicts) :]])
            while len(verdicts) < len(submits):
                before, message = len(verdicts), self._next()
                if isinstance(message, cp.Accepted):
                    verdicts.extend(message.jobs)
                    self._newest = max([self._newest, *set(message.jobs) - set(message.found)])
                elif isinstance(message, cp.Refused):
                    verdicts.extend([message.why] * message.count)
                elif isinstance(message, cp.KeyTaken):
                    submit = submits[before + message.position]
                    if text := self._reused_keys.warning(submit, message):
                        say(printable(text))
                self._serial += len(verdicts) - before

        self._despite_crashes(exchange)
        return verdicts

    def wait_for_end(self) -> None:
        """Returns when the controller has closed the connection."""
        try:
            while True:
                self._next()
        except ConnectionError:
            self._socket.close()
