"""A remote client's connections for files. A transfer that is broken off goes on where it was."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

from sexton.model.jobs import ArrayRecord, File
from sexton.protocol import files as fp
from sexton.protocol.agent import FileChunk, ReadFile
from sexton.protocol.client import Heartbeat
from sexton.store.raw_reader import RawReader
from sexton.store.state_dir import NoService, StateError
from sexton.store.transfer import PIECE_BYTES
from sexton.wire import frames, greetings, value_files

T = TypeVar("T")

_MAX_ASKED = 32  # pieces on their way
_MAX_IDLE = 4
_PAUSE_S = 0.2


class FileSource(Protocol):
    def dial(self) -> socket.socket:
        """Raises NoService, or StateError if it is no use to try again."""

    def keeps_trying(self, error: Exception) -> bool:
        """Whether to wait for a service that is out of reach."""


class _FileLink:
    def __init__(self, sock: socket.socket) -> None:
        self.close = sock.close
        self.is_clean = True  # no answer is on its way
        self._socket = sock
        self._greeting, self._is_greeted = greetings.line(fp.ROLE), False
        self._buffer = bytearray()
        self._inbox: deque[fp.FromFileStore] = deque()
        self._decoder = frames.Decoder[fp.FromFileStore](fp.FromFileStore)

    def send(self, *messages: ArrayRecord) -> None:
        self.is_clean, greeting, self._greeting = False, self._greeting, b""
        self._socket.sendall(greeting + frames.encode(messages))

    def receive(self, kind: type[T], *, is_last: bool = True) -> T:
        while not self._inbox:
            if not (data := self._socket.recv(1 << 18)):
                raise ConnectionResetError("the service closed the connection")
            self._buffer += data
            self._is_greeted = self._is_greeted or bool(greetings.take(self._buffer))
            messages = self._decoder.take(self._buffer) if self._is_greeted else []
            self._inbox += (each for each in messages if not isinstance(each, Heartbeat))
        if not isinstance(answer := self._inbox.popleft(), kind):
            raise frames.BadFrame("the service gave an answer that was not asked for")
        self.is_clean = is_last
        return answer


class FileLinks:
    """Each thread gets a connection to itself. What cannot be reached raises `Unreachable`."""

    def __init__(self, source: FileSource) -> None:
        self._source = source
        self._idle: list[_FileLink] = []
        self._pid = os.getpid()
        self._keeps_idle = True

    def close_idle(self, *, for_good: bool = False) -> None:
        self._keeps_idle &= not for_good
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    @contextmanager
    def _one_try(self) -> Iterator[Callable[[], _FileLink]]:
        """A broken connection ends the block quietly, if another try is to follow."""
        taken: list[_FileLink] = []
        was_idle = False

        def take() -> _FileLink:
            nonlocal was_idle
            if self._pid != os.getpid():  # they are the parent's
                self.close_idle(for_good=True)
            with suppress(IndexError):
                taken.append(self._idle.pop())
            if not (was_idle := bool(taken)):
                taken.append(_FileLink(self._source.dial()))
            return taken[0]

        try:
            yield take
        except (ConnectionError, NoService) as error:
            self.close_idle()
            if not was_idle:
                if not self._source.keeps_trying(error):
                    raise value_files.Unreachable(str(error)) from None
                time.sleep(_PAUSE_S)
        except (StateError, frames.BadFrame) as error:
            raise value_files.Unreachable(str(error)) from None
        finally:
            for link in taken:
                if link.is_clean and self._keeps_idle and len(self._idle) < _MAX_IDLE:
                    self._idle.append(link)
                else:
                    link.close()

    def upload(self, directory: str, files: list[File], goes_on: Callable[[], bool]) -> str:
        """Those that the service lacks. Returns what went wrong, or "".

        `goes_on` is asked between pieces.
        """
        while goes_on():
            with self._one_try() as take:
                (link := take()).send(fp.OfferFiles(files))
                offsets, error = link.receive(fp.FilesWanted).offsets, ""
                if not (wanted := [each for each in files if each[0] in offsets]):
                    return ""
                for piece in _pieces_of(directory, wanted, offsets):
                    if not goes_on():
                        return ""
                    if piece.error:
                        error = piece.error
                    else:
                        link.send(piece)
                link.send(fp.FinishUpload(wanted))
                theirs = link.receive(fp.FilesDone).error
                return error or (theirs and f"the service cannot store its files: {theirs}")
        return ""

    def download(self, file: File, offset: int) -> Generator[bytes, None, None]:
        """It asks further ahead the more is read. Raises `Removed` too."""
        name, size = file
        while offset < size:
            with self._one_try() as take:
                link, asked, ahead = take(), offset, 1
                while offset < size:
                    if places := range(asked, min(size, offset + ahead * PIECE_BYTES), PIECE_BYTES):
                        link.send(*(ReadFile(name, at) for at in places))
                        asked = places[-1] + PIECE_BYTES
                    piece = link.receive(FileChunk, is_last=asked <= offset + PIECE_BYTES)
                    if len(piece.data) < (wanted := min(PIECE_BYTES, size - offset)):
                        cause = piece.error or "it was cut short"
                        raise value_files.Removed(f"the service cannot read its file: {cause}")
                    offset += wanted
                    ahead = _MAX_ASKED if size < 8 * PIECE_BYTES else min(_MAX_ASKED, 2 * ahead)
                    yield piece.data[:wanted]

    def ask(self, request: fp.RemoveFetched | fp.CheckFetched) -> str:
        """Returns what went wrong, or ""."""
        while True:
            with self._one_try() as take:
                (link := take()).send(request)
                return link.receive(fp.FilesDone).error


def _pieces_of(directory: str, files: list[File], offsets: dict[str, int]) -> Iterator[FileChunk]:
    """At least one of each. A file that cannot be read ends with one that has an error."""
    for name, size in files:
        try:
            with open(f"{directory}/{name}", "rb", buffering=0) as file:
                for at in range(offsets[name], max(size, 1), PIECE_BYTES):
                    yield FileChunk(name, at, os.pread(file.fileno(), PIECE_BYTES, at))
        except OSError as error:
            cause = f"one of its values cannot be read from {directory}: {error.strerror}"
            yield FileChunk(name, 0, b"", cause)


class RemoteFile(RawReader):
    """A file of the service, read straight from the connection."""

    def __init__(self, links: FileLinks, file: File) -> None:
        super().__init__(file[1])
        self._links, self._file = links, file
        self._pieces = links.download(file, 0)
        self._piece, self._piece_at = b"", 0  # the last that came, and its offset

    def readinto(self, buffer: Any) -> int:
        if not self._piece_at <= self._offset <= self._piece_at + len(self._piece):
            self._pieces.close()
            self._pieces = self._links.download(self._file, self._offset)
            self._piece, self._piece_at = b"", self._offset
        if self._offset == self._piece_at + len(self._piece):
            self._piece, self._piece_at = next(self._pieces, b""), self._offset
        start = self._offset - self._piece_at
        some = memoryview(self._piece)[start : start + len(buffer)]
        buffer[: len(some)] = some
        self._offset += len(some)
        return len(some)

    def close(self) -> None:
        self._pieces.close()
        super().close()
