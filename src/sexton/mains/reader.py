"""Answers queries about a state directory in which no service runs.

It holds the directory's lock as a controller does, but only reads, so it starts nothing and changes
no job. It ends when its one client does, or is idle, so that a pager keeps nobody else waiting.
"""

import os
import select
import socket
from contextlib import suppress

from sexton import core
from sexton.contain.startup import start_clean
from sexton.controller.requests import dispatch
from sexton.controller.requests.context import ReadContext
from sexton.journal.interface import JournalError
from sexton.journal.reader import JournalReader
from sexton.protocol import client as cp
from sexton.store.state_dir import IN_USE, StateDirectory
from sexton.wire import frames

_IDLE_S = 1.0


def _answer(ctx: ReadContext, request: cp.Request) -> cp.Response:
    operation = dispatch.answer(ctx, request)
    try:
        while True:
            next(operation)
    except StopIteration as stop:
        response: cp.Response = stop.value
        return response


def main(path: str, fd: int) -> None:
    """Its first response, unasked, says whether it has read the journal."""
    start_clean([fd])
    directory, peer = StateDirectory(path), socket.socket(fileno=fd)
    try:
        if directory.lock() is None:
            os._exit(IN_USE)
        journal = JournalReader(directory.journal)
        ctx = ReadContext(core.ClusterState(), journal, directory.blobs)
        core.apply(ctx.cluster, journal.snapshot(), 0)
    except (JournalError, OSError) as error:
        peer.sendall(frames.encode([cp.Response(0, None, str(error))]))
        os._exit(2)
    buffer, decoder = bytearray(), frames.Decoder[cp.Request](cp.Request)
    with suppress(ConnectionError):
        peer.sendall(frames.encode([cp.Response(0, None)]))
        while select.select([peer], [], [], _IDLE_S)[0] and (data := peer.recv(1 << 16)):
            buffer += data
            for request in decoder.take(buffer):
                peer.sendall(frames.encode([_answer(ctx, request)]))
    journal.close()
    os._exit(0)
