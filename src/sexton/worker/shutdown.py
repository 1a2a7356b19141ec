"""Ends a worker as an interpreter ends, though it leaves by `os._exit`."""

import _io
import atexit
import gc
import io
import logging
import sys
import threading
import weakref
from contextlib import suppress

from sexton.contain.startup import say
from sexton.script import modules

# Before the grace period of an idle worker is over.
_COMPLAIN_AFTER_S = 4.0


def forget_inherited() -> None:
    """What a preloaded module registered is for the fork server to do, and not for each worker."""
    atexit._clear()
    finalize = weakref.finalize
    for each in list(finalize._registry):  # type: ignore[attr-defined]
        each.atexit = False
    finalize._registered_with_atexit = False  # type: ignore[attr-defined]


def _others() -> list[threading.Thread]:
    ours = threading.current_thread(), threading.main_thread()
    return [each for each in threading.enumerate() if not each.daemon and each not in ours]


def _join_threads() -> None:
    def complain() -> None:
        names = ", ".join(each.name for each in _others())
        say(f"a worker is about to be killed, as it still waits for the thread {names}")

    if _others():
        timer = threading.Timer(_COMPLAIN_AFTER_S, complain)
        timer.daemon = True
        timer.start()
        threading._shutdown()  # type: ignore[attr-defined]
        timer.cancel()


def _outermost_first(file: object) -> int:
    """Text may lie over a compressor, which lies over a buffer, which lies over the file."""
    order: dict[type, int] = {io.TextIOWrapper: 0, io.FileIO: 3}
    return order.get(type(file), 2 if hasattr(file, "raw") else 1)  # a buffer has `raw`


def _close_files() -> None:
    files = [each for each in gc.get_objects() if issubclass(type(each), _io._IOBase)]
    for file in sorted(files, key=_outermost_first):
        with suppress(Exception):
            if file.writable() and not _is_standard(file):
                file.close()


def _is_standard(file: _io._IOBase) -> bool:
    with suppress(OSError):
        return file.fileno() <= 2
    return False


def end(*, join_threads: bool) -> None:
    if join_threads:
        _join_threads()
    atexit._run_exitfuncs()
    if util := sys.modules.get("multiprocessing.util"):  # it may have been preloaded
        util._exit_function()
    logging.shutdown()
    held = modules.script_globals()
    for name in [name for name, value in held.items() if hasattr(type(value), "__del__")]:
        del held[name]
    _close_files()
