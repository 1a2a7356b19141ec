"""Learns of the death of a process on this machine: by its handle, where the system has those."""

import os

from sexton.contain.process import Process, is_alive, open_handle
from sexton.wire.loop import Callback, Loop, Timer

_LOOK_S = 0.25


def watch(loop: Loop, process: Process, died: Callback) -> None:
    def on_handle(handle: int) -> None:
        loop.watch(handle, None)
        os.close(handle)
        died()

    def look() -> None:
        if is_alive(process):
            Timer(loop).set(_LOOK_S, look)
        else:
            died()

    try:
        handle = open_handle(process)
    except ProcessLookupError:
        handle = None
    if handle is None:
        loop.soon(look)
    else:
        loop.watch(handle, lambda: on_handle(handle))
