"""Sends an array that lies in a mapped file as a reference to that file, in either direction.

A reference is followed only where it provably leads to the same file, and for writing only under
the same kernel: a network file system writes whole pages, so two machines would undo each other's
writes. Elsewhere a call gets a copy, and what it changes in the copy goes back to the client.
"""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from sexton.contain import rundir
from sexton.script.variables import variables
from sexton.wire import values

try:
    import numpy
except ImportError:
    numpy = None

MEMMAP: Any = numpy and numpy.memmap
ARRAY_TYPES: tuple[type, ...] = (numpy.ndarray, MEMMAP) if numpy else ()

# Which copy, the path of fields in it, a mask of the elements that changed, and their new values.
Write = tuple[int, tuple[str, ...], Any, Any]

# In a worker: each writable copy that it has unpickled, with its batch, number and first state.
_copies: list[tuple[str, int, Any, Any]] = []


@cache
def _kernel() -> str:
    return rundir.machine()[1]


def host() -> tuple[str, str]:
    """Processes that agree in this see the same files."""
    with suppress(OSError):
        return _kernel(), os.readlink("/proc/self/ns/mnt")
    return _kernel(), os.uname().nodename


def _address(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def root_of(array: Any) -> Any:
    """The `numpy.memmap` that holds this array's memory, if that is shared with a file."""
    if not array.size or array.dtype.hasobject:
        return None
    while array is not None:
        base = array.obj if isinstance(array, memoryview) else getattr(array, "base", None)
        if isinstance(base, mmap.mmap):
            # What was written to a copy-on-write map is not in its file.
            return array if isinstance(array, numpy.memmap) and array.mode != "c" else None
        array = base
    return None


def path_of(root: Any) -> str | None:
    """None if the file has no name, or has lost the one that it was opened by."""
    path = os.path.realpath(os.fsdecode(root.filename or "/"))
    if not os.path.isfile(path):
        return None
    address = _address(root)
    with suppress(OSError), open("/proc/self/maps", "rb") as lines:
        for line in lines:
            start, _, end = line.partition(b" ")[0].partition(b"-")
            if int(start, 16) <= address < int(end, 16):
                return path if line.endswith(b" %b\n" % os.fsencode(path)) else None
    return path


class MappedFile:
    """Unpickles as a `numpy.memmap`, or as None where the file cannot be used."""

    def __init__(self, path: str, like: Any, mode: str, offset: int, *, temporary: bool) -> None:
        self.path = path
        order = "F" if like.flags.f_contiguous and not like.flags.c_contiguous else "C"
        self._how = like.dtype, "r+" if mode == "w+" else mode, offset, like.shape, order
        self._temporary = temporary

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (self.path, _identify(self.path), self._how, self._temporary)


class _Identity(NamedTuple):
    kernel: str
    device: int
    inode: int
    size: int
    modified_ns: int


def _identify(path: str) -> _Identity:
    found = os.stat(path)
    return _Identity(_kernel(), found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns)


def _open(path: str, theirs: _Identity, how: tuple[Any, ...], temporary: bool) -> Any:
    try:
        ours = _identify(path)
        if ours.kernel == theirs.kernel:
            is_usable = (ours.device, ours.inode) == (theirs.device, theirs.inode)
        else:
            is_usable = how[1] != "r+" and ours[2:] == theirs[2:]
        root = numpy.memmap(path, *how) if is_usable else None
    except OSError:
        return None
    if root is not None:
        root._sexton_temporary = temporary
    return root


class ArrayView(NamedTuple):
    """Where an array lies in its root."""

    kind: type
    shape: tuple[int, ...]
    dtype: Any
    offset: int
    strides: tuple[int, ...]
    writeable: bool


def view_in(root: Any, array: Any) -> ArrayView | None:
    if array is root and array.flags.writeable:
        return None
    offset, writeable = _address(array) - _address(root), array.flags.writeable
    return ArrayView(type(array), array.shape, array.dtype, offset, array.strides, writeable)


class Copy(NamedTuple):
    """For where the file cannot be used."""

    array: Any
    kind: type
    writeable: bool
    batch: str = ""  # and its number there, if writes must go back
    number: int = 0


def rebuild(root: Any, view: ArrayView | None, otherwise: Copy | str) -> Any:
    """`otherwise` is a copy, or the message with which to fail."""
    if root is None:
        if isinstance(otherwise, str):
            raise FileNotFoundError(otherwise)
        array = otherwise.array.view(otherwise.kind)
        if not array.flags.writeable:
            array = array.copy()
        array.flags.writeable = otherwise.writeable
        if otherwise.batch:
            _copies.append((otherwise.batch, otherwise.number, array, array.copy()))
        return array
    if view is None:
        return root
    kind, shape, dtype, offset, strides, writeable = view
    array = numpy.ndarray.__new__(kind, shape, dtype, root, offset, strides)
    if kind is numpy.memmap:
        array.__array_finalize__(root)  # takes over its filename, offset and mode
    if not writeable:
        array.flags.writeable = False
    return array


def write(array: Any, path: str, mode: str) -> MappedFile:
    in_order = array.T if array.flags.f_contiguous else array
    with open(path, "wb") as file:
        file.write(numpy.ascontiguousarray(numpy.asarray(in_order)).reshape(-1).view("u1"))
    return MappedFile(path, array, mode, 0, temporary=True)


def plain_copy(array: Any) -> Any:
    return numpy.array(array, subok=False)


def _changes(new: Any, old: Any, fields: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any, Any]]:
    """Field by field and element by element, so that calls which write side by side all count."""
    if new.dtype.names:
        for name in new.dtype.names:
            yield from _changes(new[name], old[name], (*fields, name))
    elif size := new.dtype.itemsize:
        bits = f"u{size}" if size in (1, 2, 4, 8) else f"V{size}"  # nan is not equal to itself
        mask = new.view(bits) != old.view(bits)
        if mask.any():
            yield fields, mask, new[mask]


class _BatchResults:
    """A batch's results. For as long as the worker holds them, maps are pickled as references."""

    def __init__(self, results: Any, writes: list[Write], is_beside_client: bool) -> None:
        self._contents = results, writes
        reduce = _ResultReducer(is_beside_client)
        self._reducers: dict[type, Callable[[Any], Any]] = dict.fromkeys(ARRAY_TYPES, reduce)
        values.reducers.set(self._reducers)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._contents,)

    def __del__(self) -> None:
        self._reducers.clear()


class _ResultReducer:
    def __init__(self, is_beside_client: bool) -> None:
        self._is_beside_client = is_beside_client
        self._scratch = os.path.realpath(os.environ.get("SEXTON_SCRATCH", "/dev/null")) + "/"
        self._files: dict[int, tuple[Any, MappedFile | None]] = {}

    def __call__(self, array: Any) -> Any:
        root = root_of(array)
        if root is not None and id(root) not in self._files:
            self._files[id(root)] = root, self._file(root)
        if root is not None and (file := self._files[id(root)][1]):
            message = f"a call returned a map of {file.path!r}, which has since gone"
            return rebuild, (file, view_in(root, array), message)
        is_mapped = root is not None or type(array) is numpy.memmap
        return (plain_copy(array) if is_mapped else array).__reduce_ex__(5)

    def _file(self, root: Any) -> MappedFile | None:
        """Only one that will outlast the call."""
        if not self._is_beside_client or getattr(root, "_sexton_temporary", False):
            return None
        path = path_of(root)
        if path is None or path.startswith(self._scratch):
            return None
        return MappedFile(path, root, root.mode, root.offset, temporary=False)


def run_batch(batch_id: str, client: tuple[str, str], calls: Callable[[], Any]) -> _BatchResults:
    """What a worker runs. It unpickles in the client as the results and the writes to copies."""
    copies = [each[1:] for each in _copies if each[0] == batch_id]
    _copies.clear()
    variables.take_clients_values()  # as under loky, no batch sees what another did to a global
    results = calls()
    writes = [
        (number, *change)
        for number, new, old in copies
        for change in _changes(numpy.asarray(new), numpy.asarray(old))
    ]
    return _BatchResults(results, writes, host() == client)
