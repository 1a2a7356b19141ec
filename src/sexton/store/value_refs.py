"""Values on their way to jobs. A large one is a file, which lives as long as a job needs it."""

import os
import weakref
from collections.abc import Sequence
from contextlib import suppress

from sexton.client.transports.private import Transport
from sexton.contain.process import identify
from sexton.model.jobs import File, Value, files_among

# What the smallest pipe holds. A keeper writes this much to a command without waiting.
_INLINE_INPUT = 4096


class ValueRef:
    shared: "Sequence[ValueRef]" = ()  # what the stand-ins in it stand for, and its parts
    globals: Sequence[str] = ()  # of the script, which functions in it read

    def __init__(self, value: Value, directory: str, *, durable: bool = False) -> None:
        self.value = value
        if isinstance(value, tuple):
            path = f"{directory}/{value[0]}"
            weakref.finalize(self, _remove, os.getpid(), path).atexit = False
            if durable:
                with open(path, "rb") as file:
                    os.fsync(file.fileno())


def files_within(*parcels: ValueRef | None) -> tuple[File, ...]:
    return tuple(files_among(*(each.value for one in parcels if one for each in one.shared)))


def _remove(pid: int, path: str) -> None:
    if pid == os.getpid():
        with suppress(FileNotFoundError):
            os.unlink(path)


def new_name() -> str:
    """It names this process, so that what a dead client left can be told."""
    pid, start = identify(os.getpid())
    return f"{pid}-{start}-{os.urandom(12).hex()}.argument"


def of_bytes(data: memoryview, backend: Transport, inline_bytes: int = _INLINE_INPUT) -> ValueRef:
    from sexton.wire import values

    if data.nbytes <= inline_bytes:
        return ValueRef(bytes(data), "")
    return ValueRef(
        values.write(backend.incoming, new_name(), [[data]]),
        backend.incoming,
        durable=backend.durable,
    )
