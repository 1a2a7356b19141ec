"""Keeps a file's contents within reach after its name is gone, with no descriptor and no memory.

A mapping does that. Before Python 3.13 `mmap.mmap` keeps a descriptor, so libc makes it.
"""

import ctypes
import io
import mmap
import os
import weakref
from typing import Any, BinaryIO

from sexton.store.raw_reader import RawReader

# Linux allows a process 65,530 mappings, and its libraries and threads need theirs.
MAX_MAPPED = 16_384
# Pages that have been read count as the process's memory, until they are given back.
_STEP_BYTES = 2 << 20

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
            self._unmap()

    def open(self) -> BinaryIO:
        return io.BufferedReader(_MappedReader(self))

    def copy_to(self, target: memoryview, offset: int) -> int:
        """Returns how many bytes it has copied, which may be fewer than there is room for."""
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
