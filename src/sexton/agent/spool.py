"""The spool: a node's record of the attempts that it holds, which outlives a killed agent.

It is a log of frames with checksums, never synced. So it is known to be whole only within one boot
of one machine, and gets a new name otherwise. Its lock admits one agent at a time.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import suppress
from zlib import crc32

import msgspec

from sexton.model.jobs import Data
from sexton.model.messages import Report
from sexton.model.nodes import Agent, Setup

FORMAT = 1
_COMPACT_BYTES = 1 << 20


class Took(Data, tag=1):
    attempts: list[tuple[int, int]]  # each with its job


class Dropped(Data, tag=2):
    attempts: list[int]


Record = Took | Dropped | Report


class Header(msgspec.Struct):
    """The agent that last had the spool."""

    format: int
    service: str
    agent: Agent
    instances: list[str]  # its own, and those of earlier agents that it could not yet sweep
    setup: Setup


class SpoolError(Exception):
    """Its text is for the user."""


def read_header(directory: str) -> Header | None:
    try:
        with open(f"{directory}/agent", "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=Header)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _frame(records: list[Record]) -> bytes:
    body = msgspec.msgpack.encode(records)
    return len(body).to_bytes(8) + crc32(body).to_bytes(4) + body


class Spool:
    def __init__(self, directory: str, wait_s: float) -> None:
        self.directory = directory
        os.makedirs(directory, 0o700, exist_ok=True)
        if os.stat(directory).st_uid != os.geteuid():
            raise SpoolError(f"the spool {directory} belongs to another user")
        self._lock = os.open(f"{directory}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + wait_s
        while not self._try_lock():
            if time.monotonic() > deadline:
                header = read_header(directory)
                who = f" (pid {header.agent.pid} on {header.agent.machine[0]})" if header else ""
                raise SpoolError(
                    f"the spool {directory} is in use by another agent{who}; "
                    "give this one another --name"
                )
            time.sleep(0.02)
        self.earlier = read_header(directory)
        if self.earlier and self.earlier.format > FORMAT:
            raise SpoolError(f"the spool {directory} is from a newer sexton; upgrade this one")
        self.whole = os.path.exists(f"{directory}/log")
        self._log = os.open(f"{directory}/log", os.O_RDWR | os.O_CREAT, 0o600)
        self._size = 0
        self._limit = _COMPACT_BYTES

    def _try_lock(self) -> bool:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def read(self) -> list[Record]:
        """A last frame that is cut short was being written by an agent that was killed."""
        with open(f"{self.directory}/log", "rb") as file:
            data = file.read()
        records: list[Record] = []
        while (end := self._size + 12 + int.from_bytes(data[self._size :][:8])) <= len(data):
            body = data[self._size + 12 : end]
            if not body or crc32(body).to_bytes(4) != data[self._size + 8 : self._size + 12]:
                self.whole = False
                break
            records += msgspec.msgpack.decode(body, type=list[Record])
            self._size = end
        os.ftruncate(self._log, self._size)
        return records

    def clear(self) -> None:
        os.ftruncate(self._log, 0)

    def claim(self, header: Header) -> None:
        os.close(self._replace("agent", msgspec.msgpack.encode(header)))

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

    def append(self, records: list[Record], everything: Callable[[], list[Record]]) -> None:
        if not records:
            return
        if self._size > self._limit:
            with suppress(OSError):
                self.compact(everything())
                return
        frame = _frame(records)
        try:
            if os.pwrite(self._log, frame, self._size) < len(frame):
                raise OSError("the disk is full")
        except OSError:
            os.ftruncate(self._log, self._size)
            raise
        self._size += len(frame)

    def compact(self, records: list[Record]) -> None:
        frame = _frame(records)
        fresh = self._replace("log", frame)
        os.close(self._log)
        self._log, self._size, self._limit = fresh, len(frame), _COMPACT_BYTES + 2 * len(frame)
