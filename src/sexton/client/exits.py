"""What becomes of a client's open connections when it exits, or forks."""

import atexit
import os
import sys
from contextlib import suppress
from typing import Protocol

from sexton.client import feeders
from sexton.client.transports.base import Transport


class OpenConnection(Protocol):
    @property
    def transport(self) -> Transport: ...
    def flush(self) -> None: ...
    def shutdown(self) -> None: ...
    def stop_reading_streams(self, are_abandoned: bool) -> None: ...
    def join(self) -> bool: ...
    def quit(self, force: bool) -> None: ...
    def close(self, timeout_s: float | None) -> None: ...
    def after_fork(self) -> None: ...


_open: dict[OpenConnection, None] = {}  # in the order in which they were made


def register(connection: OpenConnection) -> None:
    _open[connection] = None
    # A process that multiprocessing forked runs its finalizers, but nothing from `atexit`.
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _finish_all, exitpriority=0)


def unregister(connection: OpenConnection) -> None:
    _open.pop(connection, None)


@atexit.register
def _finish_all() -> None:
    """As in the standard library, exit waits for pending jobs; but not after a Ctrl-C.

    Jobs on a service belong to it, and are neither waited for nor cancelled.
    """
    at_prompt = hasattr(sys, "ps1")
    interrupted = not at_prompt and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    private = [each for each in _open.copy() if each.transport.is_private]
    with suppress(KeyboardInterrupt):
        if not interrupted:
            feeders.finish_all()
        for connection in _open.copy().keys() - private:
            connection.flush()
            connection.transport.store.remove_copies()
        if not interrupted:
            for connection in private:
                connection.stop_reading_streams(are_abandoned=True)
                connection.shutdown()
            for connection in private:
                connection.join()
    for connection in private:
        connection.quit(force=False)
    with suppress(KeyboardInterrupt):
        for connection in private:
            connection.close(None)


def _after_fork() -> None:
    while _open:
        _open.popitem()[0].after_fork()


os.register_at_fork(after_in_child=_after_fork)
