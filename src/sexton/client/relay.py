"""What workers pass to their client while a call runs: output, log records and shared memory."""

import codecs
import logging
import os
import pickle
import sys
from contextlib import suppress
from typing import Any

from sexton.model.jobs import Final, OutputStream
from sexton.protocol.agent import Relayed
from sexton.store.client_store import ClientStore

_STREAMS: tuple[OutputStream, ...] = ("stdout", "stderr")


class _Followed:
    """One stream of one attempt."""

    def __init__(self, stream: str, number: int) -> None:
        self._stream = stream
        self.number = number
        self.offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def print(self, data: bytes, *, final: bool = False) -> None:
        self.offset += len(data)
        with suppress(Exception):  # the client's stream may be closed, or gone
            if text := self._decoder.decode(data, final):
                print(text, end="", file=getattr(sys, self._stream), flush=True)


class Relay:
    """Only the receiving thread uses it, so all of it is done before a result is ready."""

    def __init__(self) -> None:
        self._followed: dict[tuple[int, str], _Followed] = {}

    def take(self, message: Relayed) -> None:
        if message.kind == "record":
            _log(message.data)
        elif message.kind in _STREAMS:
            followed = self._of(message.job, message.kind, message.number)
            if message.offset == followed.offset:  # or else the rest comes with the job's end
                followed.print(message.data)
        else:
            _track(message.kind, os.fsdecode(message.data))

    def _of(self, job: int, stream: str, number: int) -> _Followed:
        found = self._followed.get((job, stream))
        if found is None or found.number != number:
            found = self._followed[job, stream] = _Followed(stream, number)
        return found

    def print_rest(self, final: Final, store: ClientStore) -> None:
        """Of a call whose output was kept, as on a service or another machine."""
        for stream in _STREAMS:
            followed = self._of(final.job, stream, final.attempts)
            del self._followed[final.job, stream]
            skip = followed.offset
            with suppress(OSError):
                for piece in store.pieces(final.outcome.output(stream)):
                    followed.print(piece[skip:])
                    skip = max(0, skip - len(piece))
                followed.print(b"", final=True)


def _load(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception as error:
        return f"({error})"


def _log(data: bytes) -> None:
    from sexton.script.settings import destination, handlers_of

    fields, extras, served, was_handled = pickle.loads(data)
    record = logging.makeLogRecord(fields | {name: _load(each) for name, each in extras.items()})
    if record.name.partition(".")[0] == "__mp_main__":
        record.name = record.name.replace("__mp_main__", "__main__", 1)
    logger, handlers = logging.getLogger(record.name), list(handlers_of(record.name))
    if not (handlers or was_handled) and logging.lastResort:
        handlers = [logging.lastResort]
    try:
        for handler in handlers if logger.filter(record) and not logger.disabled else ():
            if record.levelno >= handler.level and destination(handler) not in served:
                handler.handle(record)
    except Exception:  # of a filter, which must not end the connection
        logging.Handler().handleError(record)


def _track(action: str, name: str) -> None:
    """As with other pools, the client's tracker removes the blocks that nobody unlinks."""
    from multiprocessing import resource_tracker

    with suppress(OSError):
        resource_tracker.register(name, "shared_memory")  # it complains of a name that it lacks
        if action == "unregister":
            resource_tracker.unregister(name, "shared_memory")
