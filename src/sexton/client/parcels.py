"""Values on their way to jobs. A large one is a file, which lives as long as a job needs it."""

import os
import weakref
from contextlib import suppress

from sexton.model.jobs import Value

# What the smallest pipe holds. A keeper writes this much to a command without waiting.
_INLINE_INPUT = 4096


class Parcel:
    def __init__(self, value: Value, directory: str) -> None:
        self.value = value
        if isinstance(value, tuple):
            weakref.finalize(self, _remove, os.getpid(), f"{directory}/{value[0]}").atexit = False


def _remove(pid: int, path: str) -> None:
    if pid == os.getpid():
        with suppress(FileNotFoundError):
            os.unlink(path)


def new_name() -> str:
    return f"{os.urandom(12).hex()}.argument"


def of_bytes(data: memoryview, directory: str) -> Parcel:
    if data.nbytes <= _INLINE_INPUT:
        return Parcel(bytes(data), directory)
    name = new_name()
    parcel = Parcel((name, data.nbytes), directory)
    with open(f"{directory}/{name}", "wb") as file:
        file.write(data)
    return parcel
