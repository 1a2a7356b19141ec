"""What readers share whose contents are not behind a descriptor."""

import io
import os


class RawReader(io.RawIOBase):
    """A subclass's `readinto` reads from `_offset`, and moves that on."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = offset + (0, self._offset, self._size)[whence]
        return self._offset
