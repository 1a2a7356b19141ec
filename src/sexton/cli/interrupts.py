"""Makes Ctrl-C a quiet exit during imports, which may print a KeyboardInterrupt, drop or wrap it.

Nothing has started by then that would need clearing up.
"""

import _signal  # type: ignore[import-not-found]  # `signal` itself takes a while to import
import os


def exit_at_once() -> None:
    _replace(_signal.default_int_handler, _exit)


def raise_again() -> None:
    _replace(_exit, _signal.default_int_handler)


def _exit(signum: int, _: object) -> None:
    os._exit(128 + signum)


def _replace(old: object, new: object) -> None:
    try:
        if _signal.getsignal(_signal.SIGINT) is old:
            _signal.signal(_signal.SIGINT, new)
    except ValueError:  # another thread than the main one, which gets no Ctrl-C
        pass
