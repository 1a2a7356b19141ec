"""Answers questions about a state directory in which no service runs.

It holds the directory's lock as a controller does, but its loop never runs and it never commits,
so it starts nothing and changes no job. It ends when its one client does.
"""

import os
import socket
from contextlib import suppress

from sexton import core
from sexton.contain.startup import start_clean
from sexton.controller.controller import Controller
from sexton.controller.requests import jobs
from sexton.journal.memory import JournalError
from sexton.journal.writer import Journal
from sexton.protocol import client as cp
from sexton.store.state_dir import IN_USE, StateDirectory
from sexton.store.value_store import ValueStore
from sexton.wire import frames
from sexton.wire.loop import Loop

_LOOKS = (cp.Status, cp.ListJobs, cp.ListTimelineEvents)


def _answer(controller: Controller, ask: cp.Request) -> cp.Response:
    if not isinstance(ask.query, _LOOKS):
        return cp.Response(ask.id, None, "that needs a service; start one with `sexton up`")
    operation = jobs.answer(controller, ask)
    try:
        while True:
            next(operation)
    except StopIteration as stop:
        answer: cp.Response = stop.value
    if isinstance(ask.query, cp.Status):
        answer.value["controller"]["pid"] = None
    return answer


def main(path: str, fd: int) -> None:
    """Its first answer, unasked, says whether it has read the journal."""
    start_clean([fd])
    directory, peer = StateDirectory(path), socket.socket(fileno=fd)
    try:
        if directory.lock() is None:
            os._exit(IN_USE)
        cluster = core.ClusterState()
        journal = Journal(cluster, directory.journal)
        controller = Controller(Loop(), cluster, journal, ValueStore(directory.blobs))
        controller.apply(journal.restore())
    except (JournalError, OSError) as error:
        peer.sendall(frames.encode([cp.Response(0, None, str(error))]))
        os._exit(2)
    buffer, decoder = bytearray(), frames.Decoder[cp.Request](cp.Request)
    with suppress(ConnectionError):
        peer.sendall(frames.encode([cp.Response(0, None)]))
        while data := peer.recv(1 << 16):
            buffer += data
            for ask in decoder.take(buffer):
                peer.sendall(frames.encode([_answer(controller, ask)]))
    journal.close()
    os._exit(0)
