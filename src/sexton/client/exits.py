"""What becomes of open connections when their process exits or forks."""

import atexit
import os
import sys
from contextlib import suppress
from typing import Protocol


class OpenConnection(Protocol):
    def flush(self) -> None: ...
    def shutdown(self) -> None: ...
    def join(self) -> bool: ...
    def quit(self, force: bool) -> None: ...
    def close(self, timeout_s: float | None) -> None: ...
    def after_fork(self) -> None: ...


_open: dict[OpenConnection, bool] = {}  # and whether the exit waits for its jobs


def register(connection: OpenConnection, *, waits: bool) -> None:
    _open[connection] = waits
    # A process that multiprocessing forked runs its finalizers, but nothing from `atexit`.
    util = sys.modules.get("multiprocessing.util")
    if util and sys.modules["multiprocessing"].parent_process():
        util.Finalize(None, _finish_all, exitpriority=0)


def forget(connection: OpenConnection) -> None:
    _open.pop(connection, None)


@atexit.register
def _finish_all() -> None:
    """As in the standard library, exit waits for pending jobs; but not after a Ctrl-C.

    Jobs on a service belong to it, and are neither waited for nor cancelled.
    """
    at_prompt = hasattr(sys, "ps1")
    interrupted = not at_prompt and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    private = [each for each, waits in _open.copy().items() if waits]
    with suppress(KeyboardInterrupt):
        for connection in _open.copy().keys() - private:
            connection.flush()
        if not interrupted:
            for connection in private:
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
