"""Keeps a file's contents within reach after its name is gone, with no descriptor and no memory.

A mapping does that. Before Python 3.13 `mmap.mmap` keeps a descriptor, so libc makes it.
"""

import ctypes
import io
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, BinaryIO

from sexton.store.raw_reader import RawReader

# Linux allows a process 65,530 mappings, and its libraries and threads need theirs.
MAX_MAPPED = 16_384
# Pages that have been read count as the process's memory, until they are given back.
_STEP_BYTES = 2 << 20
# From this size on, a second thread shares a copy, most of whose time goes to waiting for memory.
_SHARED_BYTES = 16 << 20

_libc = ctypes.CDLL(None, use_errno=True)
_span = ctypes.c_void_p, ctypes.c_size_t
_libc.mmap.argtypes = *_span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mmap.restype = ctypes.c_ssize_t
_libc.madvise.argtypes = *_span, ctypes.c_int
_libc.munmap.argtypes = _span
_addresses: set[int] = set()


def _unmap(address: int, size: int) -> None:
    _addresses.discard(address)
    _libc.munmap(address, size)


class MappedValue:
    def __init__(self, file: BinaryIO, size: int) -> None:
        """Raises OSError. The file may be closed afterwards."""
        if len(_addresses) >= MAX_MAPPED:
            raise OSError("too many files are mapped")
        if os.fstat(file.fileno()).st_size < size:
            raise OSError("it was cut short")
        self.size = size
        self._address = 0
        self._helper: threading.Thread | None = None
        if size:
            address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
            if address == -1:
                raise OSError(ctypes.get_errno(), "it cannot be mapped")
            self._address = address
            _addresses.add(address)
            self._unmap = weakref.finalize(self, _unmap, address, size)
            self._unmap.atexit = False

    def close(self) -> None:
        """For when nobody is reading it. It is empty from now on."""
        if self.size:
            self.size = 0
            # After an interrupted read, it is unmapped once the helper has let go of it.
            if not (self._helper and self._helper.is_alive()):
                self._unmap()

    def open(self) -> BinaryIO:
        return io.BufferedReader(_MappedReader(self))

    def copy_to(self, target: memoryview, offset: int) -> int:
        """Returns how many bytes it has copied, which may be fewer than there is room for."""
        count = min(len(target), self.size - offset)
        if count < _SHARED_BYTES or (self._helper and self._helper.is_alive()):
            return self._copy_step(target, offset)
        starts = deque(range(0, count, _STEP_BYTES))
        uncopied = set(starts)

        def copy(take: Callable[[], int]) -> None:
            with suppress(IndexError):
                while True:
                    at = take()
                    self._copy_step(target[at:], offset + at)
                    uncopied.remove(at)

        # They work from opposite ends, so that they do not wait for the same new pages.
        self._helper = helper = threading.Thread(target=copy, args=[starts.pop], name="sexton copy")
        try:
            with suppress(RuntimeError):  # no thread is to be had
                helper.start()
            copy(starts.popleft)
        finally:
            starts.clear()
            if helper.is_alive():
                helper.join()
        if uncopied:
            raise MemoryError("the thread that shared the copying of a result failed")
        return count

    def _copy_step(self, target: memoryview, offset: int) -> int:
        count = min(len(target), self.size - offset, _STEP_BYTES)
        if count <= 0:
            return 0
        start = ctypes.c_char.from_buffer(target)
        ctypes.memmove(ctypes.addressof(start), self._address + offset, count)
        first, end = offset - offset % _STEP_BYTES, offset + count
        if end - first >= _STEP_BYTES or end == self.size:
            _libc.madvise(self._address + first, end - first, mmap.MADV_DONTNEED)
        return count


class _MappedReader(RawReader):
    def __init__(self, mapped: MappedValue) -> None:
        super().__init__(mapped.size)
        self._mapped = mapped

    def readinto(self, buffer: Any) -> int:
        count = self._mapped.copy_to(memoryview(buffer), self._offset)
        self._offset += count
        return count
