"""The file in which a worker holds the results of a range's calls until it sends them together.

The worker writes to it through a mapping, which takes no system call, and which its death cannot
undo. It writes each result before it claims the next call, and starts again at the beginning only
after it has sent all that is there and claimed another call. So once the agent has taken back the
rest and read the channel, the file has the results of all claimed calls but the last.
"""

import os
import struct
from contextlib import suppress

from sexton.contain.channel import write_all

# Before each result: its attempt, its wall time and its length.
HEAD = struct.Struct("=QdI")
# The worker sends what it holds once that takes this much.
FULL_BYTES = 64 << 10
MAX_RESULT_BYTES = 32 << 10
FILE_BYTES = FULL_BYTES + HEAD.size + MAX_RESULT_BYTES


class HeldResults:
    """The agent's end. Without it, as on a full disk, the worker sends each result alone."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None

    @property
    def is_open(self) -> bool:
        return self._fd is not None

    def open(self) -> str | None:
        """Returns the path, if the file could be made."""
        if self._fd is None:
            try:
                self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
                write_all(self._fd, bytes(FILE_BYTES))  # so that no write to the mapping can fail
            except OSError:
                self.close()
                return None
        return self._path

    def read(self, first: int, stop: int) -> tuple[list[bytes], list[float]]:
        """The results and wall times of these attempts, as far as it has them from the first on."""
        data = b"" if self._fd is None else os.pread(self._fd, FILE_BYTES, 0)
        values, walls_s, at = list[bytes](), list[float](), 0
        while first + len(values) < stop and at + HEAD.size <= len(data):
            attempt, wall_s, size = HEAD.unpack_from(data, at)
            if attempt != first + len(values):
                break
            at += HEAD.size + size
            values.append(data[at - size : at])
            walls_s.append(wall_s)
        return values, walls_s

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
            with suppress(OSError):
                os.unlink(self._path)
