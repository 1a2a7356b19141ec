"""The directory of large values: arguments, results and output that are too large for a message.

With a journal, a file is on the disk before anything that names it is committed.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from sexton.contain.process import Process, is_alive
from sexton.model.jobs import File, Outcome
from sexton.model.units import printable

_UNCLAIMED_S = 3600


def _sync(path: str) -> int:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
        return os.fstat(fd).st_size
    finally:
        os.close(fd)


class ValueStore:
    def __init__(self, directory: str, incoming: str | None = None) -> None:
        """Clients of a journal write into `incoming`, and remove what they wrote."""
        self.directory = directory
        self._incoming = incoming
        self.incoming = incoming or directory
        self._linked = False

    def adopt(self, files: list[File]) -> None:
        """Keeps a submit's files beyond its client's life. Raises OSError."""
        if self._incoming:
            for name, _ in files:
                if not os.path.exists(f"{self.directory}/{name}"):
                    os.link(f"{self._incoming}/{name}", f"{self.directory}/{name}")
                    self._linked = True
                if name.endswith(".file"):  # named by its content, so no one client's to remove
                    with suppress(FileNotFoundError):
                        os.unlink(f"{self._incoming}/{name}")

    def before_commit(self) -> None:
        if self._linked:
            with suppress(OSError):  # not every file system syncs directories
                _sync(self.directory)
            self._linked = False

    def receive(self, outcome: Outcome, cwd: str) -> str:
        """Blocks. Puts what the job fetched where it belongs, and returns what `secure` does."""
        if error := self.secure(outcome.files()) if self._incoming else "":
            return error
        if outcome.fetched:
            from sexton.store import archives

            try:
                archives.unpack(f"{self.directory}/{outcome.fetched[0]}", cwd)
            except (archives.ArchiveError, OSError, ValueError) as failure:
                if outcome.reason is None:
                    outcome.value, outcome.reason = None, "exception"
                    outcome.error = printable(f"cannot put what it fetched in {cwd}: {failure}")
        return ""

    def secure(self, files: list[File]) -> str:
        """Blocks. Returns what is wrong with a node's files, if anything."""
        for name, size in files:
            try:
                if _sync(f"{self.directory}/{name}") < size:
                    return f"{name} was cut short"
            except OSError as error:
                return f"{name}: {error.strerror}"
        with suppress(OSError):
            _sync(self.directory)
        return ""

    def discard(self, outcome: Outcome) -> None:
        for name, _ in outcome.files():
            with suppress(FileNotFoundError):
                os.unlink(f"{self.directory}/{name}")

    def sweep(self, is_needed: Callable[[str], bool]) -> Iterator[None]:
        """Removes what no job needs, and what dead clients left, a step at a time."""
        for count, name in enumerate(os.listdir(self.directory), 1):
            if re.fullmatch(r"[0-9a-f-]+(\.[a-z]+)+", name) and not is_needed(name):
                with suppress(FileNotFoundError):
                    os.unlink(f"{self.directory}/{name}")
            if count % 200 == 0:
                yield
        for name in os.listdir(self._incoming) if self._incoming else ():
            writer = re.match(r"(\d+)-(\d+)-", name)
            path = f"{self._incoming}/{name}"
            with suppress(FileNotFoundError):
                if writer:
                    is_left = not is_alive(Process(int(writer[1]), int(writer[2])))
                else:
                    is_left = os.path.getmtime(path) < time.time() - _UNCLAIMED_S
                if is_left:
                    os.unlink(path)
