"""Asks about what a state directory has recorded, whether or not a service runs in it."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from sexton.client.blocking import Ask, BlockingClient
from sexton.client.transports import base, launch
from sexton.contain import spawn
from sexton.protocol import client as cp
from sexton.store.state_dir import IN_USE, NoService, StateDirectory, StateError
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
        buffer = bytearray()
        while not (answers := self._decoder.take(buffer)):
            if not (data := self._socket.recv(1 << 18)):
                if self._process.wait() == IN_USE:
                    raise BlockingIOError
                raise StateError("the process that read the journal died")
            buffer += data
        if answers[0].error:
            raise StateError(answers[0].error)
        return answers[0].value

    def ask(self, query: cp.Query) -> Any:
        self._socket.sendall(frames.encode([cp.Request(1, query)]))
        return self.next_answer()

    def close(self) -> None:
        self._socket.close()
        self._process.wait()


@contextmanager
def records_of(directory: StateDirectory) -> Iterator[Ask]:
    """With no service, only `Status`, `ListJobs` and `ListTimelineEvents` are answered."""
    if not directory.has("journal.db"):
        raise StateError(f"{directory.path} holds no journal; name a state directory with --state")
    if os.stat(directory.path).st_uid != os.geteuid():
        raise StateError(f"the state directory {directory.path} belongs to another user")
    deadline = time.monotonic() + _IN_USE_TIMEOUT_S
    while time.monotonic() < deadline:
        client = None
        with suppress(NoService):
            client = BlockingClient(directory)
        if client:
            with closing(client):
                yield client.ask
            return
        with closing(_ReaderProcess(directory)) as reader:
            try:
                reader.next_answer()
            except BlockingIOError:
                address = directory.address()
                if address and address.machine[0] != socket.gethostname():
                    host = address.machine[0]
                    raise StateError(f"{directory.path} is in use on {host}; ask there") from None
            else:
                yield reader.ask
                return
        time.sleep(0.1)
    raise StateError(f"the state directory {directory.path} is in use")
