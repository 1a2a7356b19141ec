"""What becomes of a process that a call forks."""

import os
import signal
from collections.abc import Iterable
from threading import get_ident
from typing import Any, NoReturn

from sexton.worker import output


def keep_handler_from_children(handler: object) -> None:
    """SIGTERM is blocked around a fork, or Python would drop one that came to a new child."""
    masks: dict[int, Iterable[int]] = {}  # of the threads that are forking

    def block() -> None:
        masks[get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop(get_ident()))

    def in_child() -> None:
        if signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=in_child)


def leave(ok: bool, value: Any) -> NoReturn:
    """For a child that has returned from the call, or raised."""
    output.flush()
    code = (value.code or 0) if isinstance(value, SystemExit) else int(not ok)
    os._exit(code if isinstance(code, int) else 1)
