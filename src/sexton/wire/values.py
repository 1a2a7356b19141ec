"""Pickles functions, arguments and results. Only clients and workers come here.

A small value travels inside its message. A large one goes into a file, with its buffers out of
band, and only the file's name travels. So the controller never holds it, and a process that is
killed in mid-transfer blocks nobody.
"""

import io
import marshal
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import cloudpickle

Stored = bytes | tuple[str, int]

INLINE_BYTES = 32 << 10
# Pickled alike by pickle and cloudpickle, and never changed in place.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_MOST_PLAIN = 32
_ALIGNMENT = 64


# Takes cloudpickle's own function, the object and its state.
Setter = Callable[[Callable[[Any, Any], Any], Any, Any], Any]


class Hook(NamedTuple):
    """Steps in where cloudpickle gives a function or a class its state."""

    name: str
    wrapper: Callable[[], Setter]  # called before each load


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class _MainGlobals:
    """Unpickles as the receiver's `__main__`, so that a script's functions share their globals."""

    def __reduce__(self) -> tuple[Any, ...]:
        return main_globals, ()


class _Pieces(list[Any]):
    """A file that keeps what it is given, so that large byte strings are not copied."""

    write = list.append


def are_plain(items: Sequence[object]) -> bool:
    """Whether `pickle.dumps` will do for them, which takes a tenth of the time that `dump` does."""
    return (
        len(items) <= _MOST_PLAIN
        and ATOMS.issuperset(map(type, items))
        and sum(map(sys.getsizeof, items)) < INLINE_BYTES // 4
    )


def dump(
    value: object,
    directory: str,
    name: Callable[[], str],
    *,
    from_client: bool = False,
    inline_bytes: int = INLINE_BYTES,
) -> Stored:
    pieces = _Pieces()
    buffers: list[memoryview] = []

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes > INLINE_BYTES:
            buffers.append(raw)
        return raw.nbytes <= INLINE_BYTES

    pickler = cloudpickle.Pickler(pieces, 5, in_band)
    if from_client:
        pickler.globals_ref[id(main_globals())] = _MainGlobals()
    pickler.dump(value)
    sizes = [sum(map(len, pieces)), *map(len, buffers)]
    if not buffers and sizes[0] <= inline_bytes:
        return b"".join(pieces)
    table = marshal.dumps(sizes, 4)
    return write(directory, name(), [[len(table).to_bytes(8), table], pieces, *zip(buffers)])


def write(directory: str, name: str, segments: list[Any]) -> tuple[str, int]:
    """Each segment is a series of pieces, and begins at an aligned offset."""
    path = f"{directory}/{name}"
    try:
        with open(path, "wb") as file:
            for segment in segments:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.writelines(segment)
            return name, file.tell()
    except BaseException:
        remove(directory, name)
        raise


def remove(directory: str, name: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(f"{directory}/{name}")


def load(stored: Stored, directory: str, hook: Hook, *, copy: bool = False) -> Any:
    """Buffers come out writable, and writing to them changes no file."""
    if isinstance(stored, bytes):
        if hook.name.encode() in stored:
            return _Unpickler(io.BytesIO(stored), hook).load()
        return pickle.loads(stored)
    with open(f"{directory}/{stored[0]}", "rb") as file:
        if copy:
            # A mapping would hold a descriptor and disk space for as long as the result.
            memory = mmap.mmap(-1, stored[1], mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            if file.readinto(memory) != stored[1]:
                raise EOFError(f"{file.name} was cut short")
        else:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    view = memoryview(memory)
    end = 8 + int.from_bytes(view[:8])
    starts, segments = [], []
    for size in marshal.loads(view[8:end]):
        starts.append(end + -end % _ALIGNMENT)
        end = starts[-1] + size
        segments.append(view[starts[-1] : end])
    memory.seek(starts[0])
    return _Unpickler(memory, hook, segments[1:]).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, hook: Hook, buffers: list[memoryview] | None = None) -> None:
        super().__init__(file, buffers=buffers)
        self._hook = hook
        self._wrap = hook.wrapper()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        hooked = name == self._hook.name and module.startswith("cloudpickle")
        return partial(self._wrap, found) if hooked else found


def _keep_own_classes() -> Setter:
    own = set(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)
    return lambda set_state, cls, state: cls if cls in own else set_state(cls, state)


# cloudpickle would overwrite the methods of the client's classes with the worker's copies.
KEEP_OWN_CLASSES = Hook("_class_setstate", _keep_own_classes)
