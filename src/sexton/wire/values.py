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
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any, BinaryIO, NamedTuple

import cloudpickle

from sexton.contain import libc
from sexton.contain.directories import make_directory
from sexton.wire import value_files

Stored = bytes | tuple[str, int]

INLINE_BYTES = 32 << 10
# Pickled alike by pickle and cloudpickle, and never changed in place.
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
NUMBERS = frozenset({type(None), bool, int, float})
_MAX_PLAIN = 32
_ALIGNMENT = 64
_COMPARED_BYTES = 1 << 18
_PREPARED_BYTES = 4 << 20
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE, so that a file which is cut short still looks it

# Reduce functions by exact type, for the calls that are pickled in this context.
reducers = ContextVar[Mapping[type, Callable[[Any], Any]]]("reducers", default=MappingProxyType({}))

# Takes cloudpickle's own function, the object and its state.
Setter = Callable[[Callable[[Any, Any], Any], Any, Any], Any]


class StateHook(NamedTuple):
    """Steps in where cloudpickle gives a function or a class its state."""

    name: bytes
    wrapper: Callable[[], Setter]  # called before each load


def main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class Pickled(NamedTuple):
    pieces: list[Any]
    buffers: list[memoryview]  # out of band

    @property
    def sizes(self) -> list[int]:
        return [sum(map(len, self.pieces)), *map(len, self.buffers)]

    def segments(self) -> list[Any]:
        """Of its file."""
        table = marshal.dumps(self.sizes, 2)
        return [[len(table).to_bytes(8), table], self.pieces, *zip(self.buffers)]


class Writer:
    """A pickler's file. It keeps what it is given, so that large byte strings are not copied."""

    def __init__(self) -> None:
        self._pieces: list[Any] = []
        self._buffers: list[memoryview] = []
        self.write = self._pieces.append

    def in_band(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes > INLINE_BYTES:
            self._buffers.append(raw)
        return raw.nbytes <= INLINE_BYTES

    def take(self) -> Pickled:
        taken = Pickled(self._pieces[:], self._buffers[:])
        self._pieces.clear()
        self._buffers.clear()
        return taken


class PrivateMap(mmap.mmap):
    """Tells the memory of a loaded value from memory that the user shares between processes."""


def are_plain(items: Sequence[object]) -> bool:
    """Whether `pickle.dumps` will do for them, which takes a tenth of the time that `dump` does."""
    return (
        len(items) <= _MAX_PLAIN
        and ATOMS.issuperset(map(type, items))
        and sum(map(sys.getsizeof, items)) < INLINE_BYTES // 4
    )


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    """It asks for a reducer for all but the built-in atoms and containers."""

    def reducer_override(self, obj: object) -> Any:
        raise _NotPlain


class _SmallFile(list[bytes]):
    def write(self, data: bytes) -> None:
        if self or len(data) > INLINE_BYTES:
            raise _NotPlain
        self.append(data)


def dump_plain(value: object) -> bytes | None:
    """None unless it is small, and made of built-in containers and atoms. It runs no user code."""
    try:
        _PlainPickler(file := _SmallFile(), 4).dump(value)
    except Exception:  # if it cannot be pickled at all, the other pickler will say why
        return None
    return file[0]


def store(
    pickled: Pickled, directory: str, name: Callable[[], str], inline_bytes: int = INLINE_BYTES
) -> Stored:
    if not pickled.buffers and pickled.sizes[0] <= inline_bytes:
        return b"".join(pickled.pieces)
    return write(directory, name(), pickled.segments())


def is_stored_as(pickled: Pickled, path: str) -> bool:
    """Comparing is several times as fast as hashing, or as writing the file anew."""
    with suppress(OSError), open(path, "rb") as file:
        for segment in pickled.segments():
            file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            for piece in (memoryview(each) for each in segment):
                for at in range(0, len(piece), _COMPARED_BYTES):
                    some = piece[at : at + _COMPARED_BYTES]
                    if not file.read(len(some)).startswith(some):
                        return False
        return True
    return False


def write(directory: str, name: str, segments: list[Any]) -> tuple[str, int]:
    """Each segment is a series of pieces, and begins at an aligned offset."""
    path = f"{directory}/{name}"
    make_directory(directory)
    try:
        # A worker has its submitter's umask, so the mode is not left to that.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            _allocate(file.fileno(), sum(len(piece) for each in segments for piece in each))
            for segment in segments:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                file.writelines(map(_paged_in, segment))
            return name, file.tell()
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(path)
        raise


def _allocate(fd: int, size: int) -> None:
    """Finding room all at once saves a quarter of the time of a write. That reports any error.

    `os.posix_fallocate` would write every block where the file system cannot do this.
    """
    if size >= _PREPARED_BYTES and sys.platform == "linux":
        with suppress(OSError, ImportError):
            libc.call("fallocate", fd, _KEEP_SIZE, 0, size)


def _paged_in(piece: Any) -> Any:
    """A write takes three times as long if it meets pages of a mapping that were never read."""
    if type(piece) is memoryview and piece.nbytes >= _PREPARED_BYTES:
        piece[:: mmap.PAGESIZE].tobytes()
    return piece


def load(stored: Stored, directory: str, hook: StateHook) -> Any:
    """Buffers are mapped from the file. They are writable, and writing to them changes no file."""
    if isinstance(stored, bytes):
        if hook.name in stored:
            return _Unpickler(io.BytesIO(stored), hook).load()
        return pickle.loads(stored)
    with value_files.open_in_worker(directory, stored[0]) as file:
        return _Unpickler(file, hook, _buffers(file, copy=False)).load()


def load_result(open_file: Callable[[tuple[str, int]], BinaryIO], stored: Stored) -> Any:
    """Buffers are copied, as a mapping would hold a descriptor and disk space while they live."""
    if isinstance(stored, bytes):
        if KEEP_OWN_CLASSES.name in stored:
            return _Unpickler(io.BytesIO(stored), KEEP_OWN_CLASSES).load()
        return pickle.loads(stored)
    with open_file(stored) as file:
        return _Unpickler(file, KEEP_OWN_CLASSES, _buffers(file, copy=True)).load()


class _ChainedFiles:
    """One file after another."""

    file: Any

    def read(self, size: int) -> Any:
        return self.file.read(size)

    def readinto(self, buffer: Any) -> Any:
        return self.file.readinto(buffer)

    def readline(self) -> Any:
        return self.file.readline()


def load_together(parts: Sequence[Stored], directory: str) -> list[Any]:
    """What one pickler dumped in turn, so that later parts may refer to objects of earlier ones."""
    reader, loaded = _ChainedFiles(), []
    buffers: list[memoryview] = []
    with ExitStack() as stack:
        files: list[BinaryIO] = []
        for stored in parts:
            if isinstance(stored, bytes):
                files.append(io.BytesIO(stored))
            else:
                files.append(stack.enter_context(value_files.open_in_worker(directory, stored[0])))
                buffers += _buffers(files[-1], copy=False)
        unpickler = pickle.Unpickler(reader, buffers=buffers)
        for reader.file in files:
            loaded.append(unpickler.load())
    return loaded


def _buffers(file: BinaryIO, *, copy: bool) -> list[memoryview]:
    """Leaves the file at its pickle, whose strings are then read straight into their places."""
    table = file.read(int.from_bytes(file.read(8)))
    spans, end = [], 8 + len(table)
    for size in marshal.loads(table):
        start = end + -end % _ALIGNMENT
        spans.append((start, end := start + size))
    buffers = []
    if len(spans) > 1:
        first = spans[1][0] if copy else 0
        if copy:
            memory = PrivateMap(-1, end - first, mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            file.seek(first)
            if file.readinto(memory) != end - first:  # type: ignore[attr-defined]
                raise EOFError("its file was cut short")
        else:
            memory = PrivateMap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        view = memoryview(memory)
        buffers = [view[start - first : end - first] for start, end in spans[1:]]
    file.seek(spans[0][0])
    return buffers


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, hook: StateHook, buffers: list[memoryview] | None = None) -> None:
        super().__init__(file, buffers=buffers)
        self._hook = hook
        self._wrap = hook.wrapper()

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        hooked = name.encode() == self._hook.name and module.startswith("cloudpickle")
        return partial(self._wrap, found) if hooked else found


def _keep_own_classes() -> Setter:
    own = set(cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS)
    return lambda set_state, cls, state: cls if cls in own else set_state(cls, state)


# cloudpickle would overwrite the methods of the client's classes with the worker's copies.
KEEP_OWN_CLASSES = StateHook(b"_class_setstate", _keep_own_classes)
