"""Captures what a call prints, and keeps that and its stack through a crash of its worker.

The agent reads the worker's crash file once it is dead. `WorkerSetup` has that file's layout.
"""

import ctypes
import faulthandler
import io
import mmap
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sexton.contain import shortage
from sexton.contain.channel import Payload, write_all
from sexton.contain.command import INLINE_BYTES, copy_file, create_file
from sexton.contain.messages import STACK_OFFSET

_LINE_BUFFERED = 1  # _IOLBF
_libc = ctypes.CDLL(None)


class _WholeLines(io.FileIO):
    """Writes whole lines, as workers share their stdout. The rest waits in the crash file."""

    is_shared = True  # but not while it is a call's own file

    def __init__(self, memory: mmap.mmap) -> None:
        super().__init__(1, "w", closefd=False)
        self._memory: mmap.mmap | bytearray = memory
        self._line = b""
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        self._memory, self._line, self._lock = bytearray(STACK_OFFSET), b"", threading.RLock()

    def write(self, data: Any) -> int:
        with self._lock:
            text = self._line + (new := bytes(data))
            end = text.rfind(b"\n") + 1
            if len(text) - end > STACK_OFFSET - 2 or b"\r" in new or not self.is_shared:
                end = len(text)
            self._hold(text[end:])
            if end:
                write_all(1, text[:end])
        return len(new)

    def _hold(self, line: bytes) -> None:
        self._line = line
        self._memory[: 2 + len(line)] = len(line).to_bytes(2) + line

    def flush(self) -> None:
        if self._line:
            with self._lock:
                line = self._line
                self._hold(b"")
                write_all(1, line)


def _replace(name: str, file: io.FileIO) -> None:
    old = getattr(sys, name)
    old.flush()
    new = io.TextIOWrapper(file, old.encoding, old.errors, "\n", write_through=True)
    file.name, new.mode = f"<{name}>", "w"  # type: ignore[misc]
    setattr(sys, name, new)
    setattr(sys, f"__{name}__", new)


@contextmanager
def _unless_disk_is_full() -> Iterator[None]:
    """A worker can do without its files. Only a shortage is raised, as that passes."""
    try:
        yield
    except OSError as error:
        if shortage.is_shortage(error):
            raise


def keep_through_crashes(crash_file: str | None, is_captured: bool) -> None:
    """`is_captured`: stdout and stderr are files of this worker's own."""
    for name in ("stdout", "__stdoutp"):  # what native code prints; the second is of the BSDs
        with suppress(ValueError):
            _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, name), None, _LINE_BUFFERED, 0)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if is_captured:
        _replace("stdout", io.FileIO(1, "w", closefd=False))
        _replace("stderr", io.FileIO(2, "w", closefd=False))
    if crash_file is None:
        return
    with _unless_disk_is_full():
        fd = create_file(crash_file)
        write_all(fd, bytes(STACK_OFFSET))
        if not is_captured:
            _replace("stdout", _WholeLines(mmap.mmap(fd, STACK_OFFSET)))
        faulthandler.register(signal.SIGURG, fd)
        if not faulthandler.is_enabled():  # or else the user has chosen where it writes
            faulthandler.enable(fd)
            os.register_at_fork(after_in_child=faulthandler.disable)


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (this is the hot path)
            stream.flush()
        except Exception:
            pass


def flush_native() -> None:
    _libc.fflush(None)


def set_redirected(*, stdout: bool) -> None:
    """Call it before the streams change places, so that what was printed stays with its call."""
    flush()
    flush_native()
    _WholeLines.is_shared = not stdout


class Logs:
    """Keeps what each call prints, for a client that does not share the worker's stdout."""

    def __init__(self, paths: tuple[str, str], blobs: str) -> None:
        self._blobs = blobs
        self._fds: dict[str, int] = {}  # as a cleaner may remove the names
        for number, stream, path in zip((1, 2), ("stdout", "stderr"), paths, strict=True):
            with _unless_disk_is_full():  # or it prints where its agent does
                fd = self._fds[stream] = create_file(path, os.O_APPEND)
                os.dup2(fd, number)

    def are_empty(self) -> bool:
        try:
            for fd in self._fds.values():
                if os.lseek(fd, 0, os.SEEK_END):
                    return False
        except OSError:
            return False
        return True

    def take(self, attempt: int) -> tuple[Payload, Payload] | None:
        stdout, stderr = self._take(attempt, "stdout"), self._take(attempt, "stderr")
        return (stdout, stderr) if stdout or stderr else None

    def _take(self, attempt: int, stream: str) -> Payload:
        fd = self._fds.get(stream)
        try:
            if fd is None or not (size := os.lseek(fd, 0, os.SEEK_END)):
                return b""
            try:
                if size <= INLINE_BYTES:
                    return os.pread(fd, size, 0)
                name = f"{attempt}.{stream}"
                return name, shortage.retry(copy_file, fd, f"{self._blobs}/{name}")
            finally:
                os.ftruncate(fd, 0)
        except OSError as error:
            return f"sexton: this output could not be kept: {error.strerror}\n".encode()
