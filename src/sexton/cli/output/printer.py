"""Writes jobs' output to stdout and stderr, byte for byte, or with a tag before each line."""

import os
import re
import select
from collections.abc import Iterable

from sexton.model.units import printable


def write(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        try:
            view = view[os.write(fd, view) :]
        except BlockingIOError:  # whoever shares the descriptor made it so
            select.select([], [fd], [])


def tag_bytes(tag: str) -> bytes:
    """A name that is not UTF-8 stays as it is, but a control character cannot fake a line."""
    shown = re.sub(r"[\0-\x1f\x7f-\x9f]", lambda found: printable(found[0]), tag)
    return os.fsencode(shown) + b"\t"


def copy(pieces: Iterable[bytes], fd: int, tag: bytes | None) -> bool:
    """Returns False if the output stops in the middle of a line."""
    whole = True
    for piece in filter(None, pieces):
        if tag is None:
            write(fd, piece)
        else:
            for start in range(0, len(piece), 4096):  # a long tag on short lines multiplies size
                part = piece[start : start + 4096]
                write(fd, tag * whole + part[:-1].replace(b"\n", b"\n" + tag) + part[-1:])
                whole = part.endswith(b"\n")
        whole = piece.endswith(b"\n")
    if tag is not None and not whole:
        write(fd, b"\n")
        return True
    return whole
