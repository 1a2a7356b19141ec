"""What sexton was handed, and no job inherits: its stdin, and the descriptors of `<(...)`.

Nothing here reads from them, as stdin may belong to a loop around sexton.
"""

import fcntl
import os
import re
import stat
import sys
import termios
from collections.abc import Iterable
from contextlib import suppress

from .sources import InputError

_DESCRIPTOR = re.compile(r"(?<![\w/.])/(?:dev|proc/self)/fd/([0-9]{1,7})\b")
_STDIN = re.compile(r"(?<![\w/.])/(?:dev/stdin|(?:dev|proc/self)/fd/0)\b")


def stdin_holds_input() -> bool:
    """Whether a pipe or a file was given as stdin, with something in it or on its way."""
    try:
        if sys.__stdin__ is None:
            return False
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > 0 and os.lseek(0, 0, os.SEEK_CUR) == 0
        if not (stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode)):
            return False
        # In this order, or a writer that writes and exits in between would be missed.
        is_piped = stat.S_ISFIFO(status.st_mode) and _has_sibling_writer()
        return is_piped or any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def stdin_is_the_parents() -> bool:
    """Then it may be meant for the script that runs sexton. Only Linux tells."""
    return _is_stdin(f"/proc/{os.getppid()}/fd/0")


def _has_sibling_writer() -> bool:
    """The command before ours in a pipeline may not have written yet. Only Linux tells."""
    parent = os.getppid()
    with suppress(OSError), open(f"/proc/{parent}/task/{parent}/children") as children:
        return any(_is_stdin(f"/proc/{pid}/fd/1") for pid in children.read().split())
    return False


def _is_stdin(path: str) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.stat(path), os.fstat(0))
    return False


def refuse_inherited(words: Iterable[str], command: str) -> None:
    for word in words:
        for found in _DESCRIPTOR.finditer(word) if "/fd/" in word else ():
            fd = int(found[1])
            # A script may open that number for itself.
            if fd > 2 and _is_inherited(fd) and not re.search(rf"\b{fd}[<>]", command):
                raise InputError(
                    f"{found[0]} is a descriptor of sexton's, as process substitution makes, and "
                    "no job can read it; save it to a file, put the <(...) in quotes with --bash, "
                    "or write :::: <(...) to take its lines as values"
                )


def refuse_stdin(words: Iterable[str], command: str) -> None:
    # With a pipe or a redirection, a script gives its programs a stdin of their own.
    found = next(filter(None, (_STDIN.search(word) for word in words if "/" in word)), None)
    if found and not re.search(r"[|<]", command) and stdin_holds_input():
        raise InputError(
            f"{found[0]} would be empty, as jobs do not get sexton's stdin; "
            "save the input to a file, and name that"
        )


def _is_inherited(fd: int) -> bool:
    with suppress(OSError):
        return os.get_inheritable(fd)
    return False
