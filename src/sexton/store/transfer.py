"""Moves files over a connection.

The receiver asks for each piece, and only a few are ever under way, so a kill or a heartbeat never
waits behind more than those.
"""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from sexton.model.jobs import File, Outcome, Value
from sexton.protocol.agent import FileChunk, ReadFile
from sexton.protocol.client import NestedFileChunk
from sexton.wire.connection import Peer
from sexton.wire.loop import Loop, Timer

PIECE_BYTES = 128 << 10
_UNASKED_BYTES = 512 << 10
_WINDOW = 4
_RETRY_S = 1.0
_MAX_UNUSED_BYTES = 1 << 30
_MAX_UNUSED = 64


def read_piece(directory: str, read: ReadFile) -> FileChunk:
    try:
        with open(f"{directory}/{read.name}", "rb", buffering=0) as file:
            data = os.pread(file.fileno(), PIECE_BYTES, read.offset)
        return FileChunk(read.name, read.offset, data)
    except FileNotFoundError:
        return FileChunk(read.name, read.offset, b"", "it was removed")
    except OSError as error:
        return FileChunk(read.name, read.offset, b"", error.strerror or "cannot be read")


def start_of_last(values: list[Value], size: int) -> int:
    """The offset from which the values, laid end to end, have that many bytes left."""
    return max(0, sum(len(each) if isinstance(each, bytes) else each[1] for each in values) - size)


def read_values(directory: str, values: list[Value], offset: int) -> bytes:
    """A piece of the values, laid end to end."""
    for value in values:
        size = len(value) if isinstance(value, bytes) else value[1]
        if offset >= size:
            offset -= size
        elif isinstance(value, bytes):
            return value[offset : offset + PIECE_BYTES]
        else:
            return read_piece(directory, ReadFile(value[0], offset)).data
    return b""


def unasked_pieces(path: str, name: str) -> Iterator[NestedFileChunk]:
    """For the files of nested jobs, which go ahead of the message that names them. At least one.

    No descriptor is held between pieces, which may be asked for much later.
    """
    offset = 0
    while True:
        with open(path, "rb", buffering=0) as file:
            piece = os.pread(file.fileno(), _UNASKED_BYTES, offset)
        if offset and not piece:
            return
        yield NestedFileChunk(name, offset, piece)
        if not piece:
            return
        offset += len(piece)


class _Download:
    def __init__(self, name: str, size: int, have: int) -> None:
        self.name = name
        self.size = size
        self.have = self.asked = have
        self.waiters: list[Callable[[str], None]] = []


class Fetcher:
    """Goes on where it was after a broken connection, and waits while its disk is full."""

    def __init__(self, loop: Loop, directory: str) -> None:
        self._directory = directory
        self._peer: Peer | None = None
        self._downloads: dict[str, _Download] = {}
        self._turns: deque[_Download] = deque()
        self._unanswered = 0
        self._pause = Timer(loop)

    def connect(self, peer: Peer | None) -> None:
        self._peer, self._unanswered = peer, 0
        self._rewind()

    def _rewind(self) -> None:
        for download in self._downloads.values():
            download.asked = download.have
        self._turns = deque(self._downloads.values())
        self._ask()

    def close(self) -> None:
        self._downloads.clear()
        self.connect(None)

    def abandon(self, name: str) -> None:
        """Nobody waits for it any more."""
        if download := self._downloads.get(name):
            download.waiters.clear()
            self._end(download, "")

    def cut_short(self, outcome: Outcome) -> None:
        """For a killed attempt: its output ends with what has arrived, and its result goes."""
        ended = []
        for field in ("value", "stdout", "stderr"):
            value = getattr(outcome, field)
            if type(value) is not tuple or not (download := self._downloads.get(value[0])):
                continue
            path = f"{self._directory}/{download.name}"
            setattr(outcome, field, None if field == "value" else b"")
            with suppress(OSError):
                if field == "value":
                    os.unlink(f"{path}.part")
                else:
                    os.rename(f"{path}.part", path)
                    setattr(outcome, field, (download.name, download.have))
            if field == "value":
                outcome.reason = outcome.reason or "kill"
            else:
                outcome.error = outcome.error or "its output was cut short by the kill"
            ended.append(download)
        for download in ended:
            self._end(download, "")

    def fetch(self, files: list[File], then: Callable[[str], None]) -> None:
        """`then` gets an error, or nothing once all the files are here."""
        missing = dict(each for each in files if not os.path.exists(f"{self._directory}/{each[0]}"))
        errors: list[str] = []

        def arrived(error: str) -> None:
            errors.append(error)
            if len(errors) == len(missing):
                then(max(errors))

        for name, size in missing.items():
            if name not in self._downloads:
                part = f"{self._directory}/{name}.part"
                have = os.path.getsize(part) if os.path.exists(part) else 0
                # Back to a whole piece, and short of the end, so that there is one to ask for.
                have = max(0, min(have, size - 1)) // PIECE_BYTES * PIECE_BYTES
                self._downloads[name] = _Download(name, size, have)
                self._turns.append(self._downloads[name])
            self._downloads[name].waiters.append(arrived)
        if missing:
            self._ask()
        else:
            then("")

    def _ask(self) -> None:
        """Files take turns, so that a small one does not wait for a large one."""
        while self._peer and self._turns and self._unanswered < _WINDOW and not self._pause.is_set:
            download = self._turns.popleft()
            self._peer.send([ReadFile(download.name, download.asked)])
            self._unanswered += 1
            download.asked += PIECE_BYTES
            if download.asked < download.size:
                self._turns.append(download)

    def receive(self, piece: FileChunk) -> None:
        self._unanswered -= 1
        download = self._downloads.get(piece.name)
        if download and piece.offset == download.have:
            wanted = min(PIECE_BYTES, download.size - download.have)
            if len(piece.data) < wanted or piece.error:
                self._end(download, f"{piece.name}: {piece.error or 'it was cut short'}")
            else:
                self._store(download, piece.data[:wanted])
        self._ask()

    def _store(self, download: _Download, data: bytes) -> None:
        path = f"{self._directory}/{download.name}"
        try:
            with open(os.open(f"{path}.part", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(download.have)
                file.write(data)
            if download.have + len(data) == download.size:
                os.rename(f"{path}.part", path)
        except OSError:
            self._pause.set(_RETRY_S, self._rewind)
            return
        download.have += len(data)
        if download.have == download.size:
            self._end(download, "")

    def _end(self, download: _Download, error: str) -> None:
        del self._downloads[download.name]
        if download in self._turns:
            self._turns.remove(download)
        for waiter in download.waiters:
            waiter(error)


class NodeCache:
    """The files that a remote node has fetched. Jobs may share one, so a few are kept a while."""

    def __init__(self, fetcher: Fetcher, directory: str) -> None:
        self._fetcher = fetcher
        self._directory = directory
        self._users: Counter[str] = Counter()
        self._unused: dict[str, int] = {}  # the longest unused first

    def get(self, files: list[File], then: Callable[[str], None]) -> None:
        for name, _ in files:
            self._users[name] += 1
            self._unused.pop(name, None)
        self._fetcher.fetch(files, then)

    def keep(self, file: File) -> None:
        """A result that was made here, and that a later job may have among its arguments."""
        self._users[file[0]] += 1
        self.release([file])

    def release(self, files: list[File]) -> None:
        for name, size in files:
            self._users[name] -= 1
            if not self._users[name]:
                del self._users[name]
                self._fetcher.abandon(name)
                self._unused[name] = size
        # The newest stays whatever its size: the next job is likely to want it.
        while len(self._unused) > 1 and (
            len(self._unused) > _MAX_UNUSED or sum(self._unused.values()) > _MAX_UNUSED_BYTES
        ):
            name = next(iter(self._unused))
            del self._unused[name]
            for suffix in ("", ".part"):
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._directory}/{name}{suffix}")
