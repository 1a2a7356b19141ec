"""Asks about what a state directory has recorded, whether or not a service runs in it."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sexton.client.blocking import BlockingClient, list_jobs
from sexton.client.transports import base, launch
from sexton.client.transports.endpoint import Endpoint
from sexton.contain import spawn
from sexton.protocol import client as cp
from sexton.store.state_dir import IN_USE, NoService, OutOfReach, StateDirectory, StateError
from sexton.wire import frames

# How long to wait for a controller that is starting or ending, or for another reader.
_IN_USE_TIMEOUT_S = 60.0


class _ReaderProcess:
    """A process of ours that holds the directory meanwhile: see `sexton.mains.reader`."""

    def __init__(self, directory: StateDirectory) -> None:
        self._socket, theirs = map(base.blocking_socket, socket.socketpair())
        with theirs:
            argv = spawn.argv(spawn.JOURNAL_READER, directory.path, theirs.fileno())
            self._process = launch.start(argv, [theirs.fileno()], None)
        self._decoder = frames.Decoder[cp.Response](cp.Response)

    def next_answer(self) -> Any:
        """Raises EOFError if the process could not have the directory, or has let go of it."""
        buffer = bytearray()
        while not (answers := self._decoder.take(buffer)):
            data = b""
            with suppress(ConnectionError):
                data = self._socket.recv(1 << 18)
            if not data:
                if self._process.wait() in (0, IN_USE):
                    raise EOFError
                raise StateError("the process that read the journal died")
            buffer += data
        if answers[0].error:
            raise StateError(answers[0].error)
        return answers[0].value

    def ask(self, query: cp.Query) -> Any:
        with suppress(ConnectionError):
            self._socket.sendall(frames.encode([cp.Request(1, query)]))
        return self.next_answer()

    def close(self) -> None:
        self._socket.close()
        self._process.wait()


class RecordsClient:
    """Asks the service or, if none runs, reads the journal. It is for queries that only read."""

    def __init__(
        self, endpoint: Endpoint, timeout_s: float | None = None, *, persists: bool = False
    ) -> None:
        self.endpoint = endpoint
        self.no_service = ""  # why the journal is being read
        self._settings = timeout_s, persists
        self._source = self._open()

    def _open(self) -> BlockingClient | _ReaderProcess:
        directory, (timeout_s, persists) = self.endpoint.directory, self._settings
        deadline = time.monotonic() + _IN_USE_TIMEOUT_S
        while time.monotonic() < deadline:
            try:
                self.no_service = ""
                return BlockingClient(self.endpoint, timeout_s, persists=persists)
            except NoService as error:
                if directory is None or isinstance(error, OutOfReach):
                    raise
                self.no_service, address = str(error), directory.address()
                if not directory.has("journal.db") or (address and address.runs_here()):
                    raise
            if os.stat(directory.path).st_uid != os.geteuid():
                raise StateError(f"the state directory {directory.path} belongs to another user")
            reader = _ReaderProcess(directory)
            try:
                reader.next_answer()
                return reader
            except EOFError:
                reader.close()
            except BaseException:
                reader.close()
                raise
            time.sleep(0.1)
        raise StateError(f"the state directory {self.endpoint.name} is in use")

    def ask(self, query: cp.Query) -> Any:
        while True:
            try:
                return self._source.ask(query)
            except EOFError:
                self._source.close()
                self._source = self._open()

    def clear_deadline(self) -> None:
        if isinstance(self._source, BlockingClient):
            self._source.deadline = None

    def jobs(self, selection: cp.Selection) -> Iterator[dict[str, Any]]:
        return list_jobs(self.ask, selection)

    def take_fetched(self, selection: cp.Selection) -> Iterator[tuple[cp.Fetched, str]]:
        if isinstance(self._source, BlockingClient):
            yield from self._source.take_fetched(selection)

    def close(self) -> None:
        self._source.close()
