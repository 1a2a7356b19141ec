"""The spool: a node's record of the attempts that it holds, which outlives a killed agent.

It is a log of frames with checksums, never synced. So it is known to be whole only within one boot
of one machine, and gets a new name otherwise. Its lock admits one agent at a time. The lock file
also says how long the log must at least be, which shows a log that was cut short.
"""

import fcntl
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from zlib import crc32

import msgspec

from sexton.contain.directories import make_directory
from sexton.model import released
from sexton.model.jobs import ArrayRecord
from sexton.model.nodes import AgentId, NodeSetup
from sexton.protocol.agent import Finished, Report

FORMAT = 1
_COMPACT_BYTES = 1 << 20
_HEAD_BYTES = 16
# What a worker prints gathers in such a file.
WORKER_LOG = re.compile(r"[0-9a-f]+\.std(out|err)")
_OWN_NAMES = {"lock", "agent", "log", "new", "blobs"}


class SpoolAdd(ArrayRecord, tag=1):
    """A range that is split is added again, in its parts."""

    attempts: list[tuple[int, int]]  # each with its job
    counts: dict[int, int] = {}  # noqa: RUF012 (msgspec copies it) of the ranges among them


class SpoolRemove(ArrayRecord, tag=2):
    attempts: list[int]


SpoolRecord = SpoolAdd | SpoolRemove | Report


class Header(msgspec.Struct):
    """The agent that last had the spool."""

    format: int
    service: str
    agent: AgentId
    run_dirs: list[str] = msgspec.field(name="instances")  # its own, and earlier unswept ones
    setup: NodeSetup


class _AnyHeader(msgspec.Struct):
    format: int


class SpoolError(Exception):
    """Its text is for the user."""


def read_header(directory: str) -> Header | None:
    """Raises SpoolError."""
    try:
        with open(f"{directory}/agent", "rb") as file:
            data = file.read()
        if msgspec.msgpack.decode(data, type=_AnyHeader).format > FORMAT:
            raise SpoolError(f"the spool {directory} is from a newer sexton; upgrade this one")
        return msgspec.msgpack.decode(data, type=Header)
    except (FileNotFoundError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def _checked(data: bytes) -> bytes:
    return data + crc32(data).to_bytes(4)


def _frame(records: list[SpoolRecord]) -> bytes:
    """The length has a checksum too, or damage to it would pass for a write that was cut short."""
    body = msgspec.msgpack.encode(records)
    return _checked(len(body).to_bytes(8) + crc32(body).to_bytes(4)) + body


def _prepare(directory: str) -> None:
    """An agent overwrites and removes files here, so it takes no directory that is another's."""
    os.makedirs(directory, 0o700, exist_ok=True)
    found = os.stat(directory)
    if found.st_uid != os.geteuid():
        raise SpoolError(f"the spool {directory} belongs to another user")
    names = set(os.listdir(directory)) - {"lost+found"}
    others = [name for name in names - _OWN_NAMES if not WORKER_LOG.fullmatch(name)]
    if names and (others or "lock" not in names) and not read_header(directory):
        raise SpoolError(f"{directory} holds other files; give --spool a new or empty directory")
    if found.st_mode & 0o077:
        os.chmod(directory, 0o700)


class Spool:
    """It is read, then claimed, and only then written to."""

    def __init__(self, directory: str, wait_s: float) -> None:
        self.directory = directory
        deadline = time.monotonic() + wait_s
        while not self._try_lock():
            if time.monotonic() > deadline:
                header = read_header(directory)
                who = f" (pid {header.agent.pid} on {header.agent.machine[0]})" if header else ""
                raise SpoolError(
                    f"the spool {directory} is in use by another agent{who}; "
                    "give this one another --name, or --spool"
                )
            time.sleep(0.02)
        self._log = -1
        try:
            self.earlier = read_header(directory)
        except SpoolError:
            self.close()
            raise
        self.whole = True
        self._size = 0
        self._limit = _COMPACT_BYTES

    def _try_lock(self) -> bool:
        """Opened anew each time, as an agent that leaves removes its spool, lock and all."""
        _prepare(self.directory)
        with suppress(BlockingIOError, FileNotFoundError):
            self._lock = self._new_lock()
            return True
        return False

    def _new_lock(self) -> int:
        path = f"{self.directory}/lock"
        lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock), os.stat(path)):
                raise FileNotFoundError(path)
        except OSError:
            os.close(lock)
            raise
        return lock

    def read(self) -> list[SpoolRecord]:
        """A last frame that is cut short was being written by an agent that was killed."""
        try:
            with open(f"{self.directory}/log", "rb") as file:
                data = file.read()
        except FileNotFoundError:
            data, self.whole = b"", False
        records: list[SpoolRecord] = []
        while (start := self._size + _HEAD_BYTES) <= len(data):
            head = data[self._size : start]
            end = start + int.from_bytes(head[:8])
            is_intact = head == _checked(head[:12])
            if is_intact and end > len(data):
                break
            if not is_intact or crc32(data[start:end]).to_bytes(4) != head[8:12]:
                self.whole = False
                break
            try:
                records += msgspec.msgpack.decode(data[start:end], type=list[SpoolRecord])
            except (msgspec.DecodeError, UnicodeDecodeError):
                self.whole = False
                break
            self._size = end
        if self._size < int.from_bytes(os.pread(self._lock, 8, 0)):
            self.whole = False
        for record in records:
            if type(record) is Finished:
                released.outcome(record.outcome)
        return records

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(f"{self.directory}/log")

    def claim(self, header: Header) -> None:
        """A broken log is mended only once the header has a new name for it."""
        os.close(self._replace("agent", msgspec.msgpack.encode(header)))
        self._log = os.open(f"{self.directory}/log", os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._log, self._size)
        self._header = header
        with suppress(OSError):  # on a full disk nothing is added either
            self._require(self._size)

    def _require(self, size: int) -> None:
        os.pwrite(self._lock, size.to_bytes(8), 0)

    def restore(self, all_records: Callable[[], list[SpoolRecord]]) -> None:
        """Writes its files anew if a cleaner has removed any. Raises OSError."""
        make_directory(f"{self.directory}/blobs", parents=True)
        missing = {"lock", "log", "agent"}.difference(os.listdir(self.directory))
        if not missing:
            return
        if "lock" in missing:
            lock, self._lock = self._lock, self._new_lock()
            os.close(lock)
        self.compact(all_records())
        os.close(self._replace("agent", msgspec.msgpack.encode(self._header)))

    def close(self) -> None:
        if self._log >= 0:
            os.close(self._log)
        os.close(self._lock)

    def _replace(self, name: str, data: bytes) -> int:
        fd = os.open(f"{self.directory}/new", os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
        try:
            with open(fd, "wb", closefd=False) as file:
                file.write(data)
            os.rename(f"{self.directory}/new", f"{self.directory}/{name}")
        except OSError:
            os.close(fd)
            raise
        return fd

    def append(
        self, records: list[SpoolRecord], all_records: Callable[[], list[SpoolRecord]]
    ) -> None:
        """Raises OSError, having kept none of them."""
        if not records:
            return
        if self._size > self._limit:
            with suppress(OSError):
                self.compact(all_records())
                return
        frame = _frame(records)
        try:
            if os.pwrite(self._log, frame, self._size) < len(frame):
                raise OSError("the disk is full")
            if type(records[0]) is SpoolAdd:  # to lose any other record makes no job run twice
                self._require(self._size + len(frame))
        except OSError:
            os.ftruncate(self._log, self._size)
            raise
        self._size += len(frame)

    def compact(self, records: list[SpoolRecord]) -> None:
        frame = _frame(records)
        self._require(min(len(frame), self._size))
        fresh = self._replace("log", frame)
        os.close(self._log)
        self._log, self._size, self._limit = fresh, len(frame), _COMPACT_BYTES + 2 * len(frame)
        with suppress(OSError):  # the records are kept, so this must not raise
            self._require(self._size)
