"""Keeps what each call prints, for a client that does not share the worker's stdout."""

import os
import shutil
from contextlib import suppress

from sexton.contain.command import Stored

_INLINE_BYTES = 16 << 10


class Logs:
    def __init__(self, paths: tuple[str, str], blobs: str) -> None:
        self._paths = paths
        self._blobs = blobs
        for number, path in enumerate(paths, 1):
            with suppress(OSError):  # on a full disk, it prints where its agent does
                fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
                os.dup2(fd, number)
                os.close(fd)

    def take(self, ticket: int) -> tuple[Stored, Stored] | None:
        stdout, stderr = self._take(1, ticket, "stdout"), self._take(2, ticket, "stderr")
        return (stdout, stderr) if stdout or stderr else None

    def _take(self, fd: int, ticket: int, stream: str) -> Stored:
        try:
            size = os.lseek(fd, 0, os.SEEK_END)
            if not size:
                return b""
            path, name = self._paths[fd - 1], f"{ticket}.{stream}"
            try:
                if size <= _INLINE_BYTES:
                    return os.pread(fd, size, 0)
                return name, os.path.getsize(shutil.copyfile(path, f"{self._blobs}/{name}"))
            finally:
                os.truncate(path, 0)
        except OSError as error:
            return f"sexton: this output could not be kept: {error.strerror}\n".encode()
