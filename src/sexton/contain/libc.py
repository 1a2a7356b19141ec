"""The calls of Linux's C library that Python does not offer."""

import os
from functools import cache
from typing import Any

_PR_SET_CHILD_SUBREAPER = 36


@cache
def _library() -> Any:
    import ctypes  # slow to import, and a client needs none

    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes | None) -> None:
    """For a function that returns 0, or else sets errno. Raises OSError."""
    import ctypes

    words = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments]
    if getattr(_library(), name)(*words):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def become_subreaper() -> None:
    call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
