"""The connection of a pool whose service is on another machine."""

import socket
from collections import deque
from functools import partial

from msgspec import structs

from sexton.client.connection import ABSENT_S, Connection
from sexton.client.transports.tls import TlsTransport
from sexton.model.jobs import ArrayRecord, Final
from sexton.protocol import client as cp
from sexton.protocol.agent import StopMode


class RemoteConnection(Connection):
    transport: TlsTransport

    def __init__(self, transport: TlsTransport) -> None:
        self._store = transport.store
        self._is_uploading = False
        self._urgent: deque[cp.Stop] = deque()  # copies of those that wait behind an upload
        self._upload_error = ""  # the last
        self._fetch_errors: dict[int, str] = {}  # by job, until its end arrives
        super().__init__(transport)

    def stop(self, stop_mode: StopMode, jobs: list[int] | None = None) -> None:
        if self._is_uploading:
            self._urgent.append(cp.Stop(stop_mode, jobs))
        super().stop(stop_mode, jobs)

    def flush(self) -> None:
        super().flush()
        if (count := len(self.session.unanswered)) and self._has_given_up():
            self._warn(
                f"{count:,} of its jobs may not have been submitted: {self.transport.absence}"
            )

    def _has_given_up(self) -> bool:
        """The receiving thread may be waiting for a file, and not know."""
        return super()._has_given_up() or self.transport.dialer.absent_s > ABSENT_S

    def _write(self, sock: socket.socket, messages: list[ArrayRecord]) -> None:
        if isinstance(messages[0], cp.Hello):  # it must not wait: the controller would hang up
            self._store.on_reconnected()
            super()._write(sock, [messages.pop(0)])
        for at, message in enumerate(messages):
            if type(message) is cp.UseContext or type(message) is cp.Prepare:
                messages[at] = type(message)(self.transport.place.added_to(message.context))
        self._is_uploading = True
        error = self._store.upload_for(messages, partial(self._between_pieces, sock))
        self._is_uploading = False
        self._urgent.clear()
        self._upload_error = error or self._upload_error
        if messages and self._is_current(sock):  # or else they are repeated on the next
            super()._write(sock, messages)

    def _is_current(self, sock: socket.socket) -> bool:
        return sock is self.transport.socket and not self.transport.is_abandoned

    def _between_pieces(self, sock: socket.socket) -> bool:
        while self._urgent:
            super()._write(sock, [self._urgent.popleft()])
        return self._is_current(sock)

    def _on_message(self, message: cp.ToClient) -> None:
        if type(message) is Final:
            if self._fetch_errors and (error := self._fetch_errors.pop(message.job, "")):
                message = _with_failure(message, error)
        elif type(message) is cp.Refused:
            message = self._with_cause(message)
        super()._on_message(message)

    def _with_cause(self, refused: cp.Refused) -> cp.Refused:
        """The controller sees only that a file is missing."""
        self._store.forget_uploads()
        if refused.lacks_file and self._upload_error:
            return structs.replace(refused, why=self._upload_error)
        return refused

    def _on_other(self, message: cp.ToClient) -> None:
        if isinstance(message, cp.Heartbeat):
            self.transport.dialer.on_heard()
        elif isinstance(message, cp.Fetched):
            if message.host == self.transport.place.host and (error := self._store.unpack(message)):
                self._fetch_errors[message.job] = error
        elif isinstance(message, cp.HelloAccepted) and message.last_job < self._newest_job():
            self.fail("the service has lost its journal, and with it these jobs", stop=False)
            self.transport.abandon()
            raise ConnectionAbortedError  # all that follows is about other jobs
        else:
            super()._on_other(message)

    def _newest_job(self) -> int:
        with self._session_lock:
            return max(self.session.followed(), default=0)


def _with_failure(final: Final, error: str) -> Final:
    if final.state != "done":
        return final
    outcome = structs.replace(final.outcome, value=None, reason="exception", error=error)
    return structs.replace(final, state="failed", reason="exception", outcome=outcome)
