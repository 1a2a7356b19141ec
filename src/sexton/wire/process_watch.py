"""Learns of the death of a process on this machine: by its handle, where the system has those."""

import os
from contextlib import suppress

from sexton.contain.process import Process, is_alive, open_handle
from sexton.wire.loop import Callback, Loop, Timer

_POLL_S = 0.25


def watch(loop: Loop, process: Process, died: Callback) -> None:
    def on_handle(handle: int) -> None:
        loop.watch(handle, None)
        os.close(handle)
        died()

    def poll() -> None:
        if is_alive(process):
            Timer(loop).set(_POLL_S, poll)
        else:
            died()

    with suppress(ProcessLookupError):
        if (handle := open_handle(process)) is not None:
            loop.watch(handle, lambda: on_handle(handle))
            return
    loop.soon(poll)
