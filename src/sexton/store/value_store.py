"""The controller's store of values: arguments, results and output that are too large for a message.

In a temporary store a file goes as soon as it has been read, or nobody is left to read it. In a
persistent one it stays until its job is forgotten, and is on the disk before any commit names it.
"""

import os
import re
import time
from collections.abc import Callable, Container, Iterator
from contextlib import suppress

from sexton.contain.directories import make_directory
from sexton.contain.process import Process, is_alive
from sexton.model.jobs import Context, File, Options, Outcome
from sexton.model.tasks import Task, inputs
from sexton.model.units import printable
from sexton.store.fetched import KeptArchives, is_within_reach
from sexton.wire import value_files

_UNCLAIMED_S = 3600


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _sync(path: str) -> int:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
        return os.fstat(fd).st_size
    finally:
        os.close(fd)


class ValueStore:
    """The temporary kind. Its client writes into the directory, and removes what it has read."""

    def __init__(self, directory: str, fetched: str = "") -> None:
        self.directory = self._incoming = directory
        self._discarded: list[Outcome] = []
        self._unwanted: set[str] = set()
        self.fetched = KeptArchives(fetched or f"{directory}/fetched")

    def keep_inputs(self, task: Task, context: Context, options: Options) -> None:
        """For as long as their job needs them. Raises OSError."""

    def keep(self, files: list[File]) -> None:
        """Raises OSError."""

    def write_upload(self, name: str, offset: int, data: bytes) -> None:
        """For a client that does not share the directory. Raises OSError."""
        path = f"{self._incoming}/{name}"
        if not offset:
            make_directory(self._incoming)
        # If its beginning has been removed, it stays missing.
        with open(os.open(path, os.O_WRONLY | (0 if offset else os.O_CREAT), 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)

    def remove_upload(self, name: str) -> None:
        if name.endswith(".argument"):  # a file that is named by its content may be another's too
            _remove(f"{self._incoming}/{name}")

    def wanted(self, files: list[File]) -> dict[str, int]:
        """Blocks. Of each file that is missing, how much has arrived from a remote client."""
        offsets = {}
        for name, size in files:
            if not any(os.path.exists(f"{at}/{name}") for at in (self._incoming, self.directory)):
                offsets[name] = 0
                with suppress(OSError):
                    offsets[name] = min(size, os.path.getsize(f"{self._incoming}/{name}.part"))
        return offsets

    def write_part(self, name: str, offset: int, data: bytes) -> str:
        """Returns what went wrong, or "". The file then stays missing, and takes no space."""
        try:
            self.write_upload(f"{name}.part", offset, data)
        except FileNotFoundError:
            pass  # an earlier piece failed, or another client has finished the same file
        except OSError as error:
            with suppress(OSError):
                os.unlink(f"{self._incoming}/{name}.part")
            return error.strerror or str(error)
        return ""

    def finish_parts(self, files: list[File]) -> str:
        """Blocks. Returns why any of them is still missing, or ""."""
        error = ""
        for name, size in files:
            path, cause = f"{self._incoming}/{name}", "a file was cut short"
            try:
                if _sync(f"{path}.part") == size:
                    os.rename(f"{path}.part", path)
                else:
                    os.unlink(f"{path}.part")
            except OSError as failure:
                cause = failure.strerror or str(failure)
            error = cause if self.wanted([(name, size)]) else error
        return error

    def remove_unclaimed(self, name: str) -> None:
        """A remote client's upload for one submit, if no job has taken it."""
        if name.endswith(".argument") and not name.endswith(value_files.REUSED):
            _remove(f"{self._incoming}/{name}")

    def directory_of(self, name: str) -> str:
        """For a remote client that reads the file."""
        return self.fetched.directory if name.endswith(".fetched") else self.directory

    def must_receive(self, outcome: Outcome) -> bool:
        """Whether `receive` has work to do before the outcome counts."""
        return outcome.fetched is not None

    def receive(self, outcome: Outcome, cwd: str, job: int, context: Context) -> str:
        """Blocks. Returns what is wrong with the job's files, or "".

        What it fetched is unpacked in `cwd`, or kept for a client that would not find it there.
        """
        if outcome.fetched:
            from sexton.store import archives

            try:
                if is_within_reach(context, cwd):
                    with open(f"{self.directory}/{outcome.fetched[0]}", "rb") as archive:
                        archives.unpack(archive, cwd)
                else:
                    whose = job, context.host, os.fsencode(cwd)
                    self.fetched.keep(self.directory, outcome.fetched, *whose)
            except (archives.ArchiveError, OSError, ValueError) as failure:
                if outcome.reason is None:
                    outcome.value, outcome.reason = None, "exception"
                    outcome.error = printable(f"cannot put what it fetched in {cwd}: {failure}")
        return ""

    def discard_after_commit(self, outcome: Outcome) -> None:
        """Nobody will ever read its files."""
        self._discarded.append(outcome)

    def release_after_commit(self, outcome: Outcome) -> None:
        """Its job's client will not read its files."""
        self._discarded.append(outcome)

    def pin(self, name: str) -> str:
        """Returns a name under which the file outlasts its release, until `unpin`, or raises."""
        pinned = f"{os.urandom(12).hex()}.pinned"
        os.link(f"{self.directory}/{name}", f"{self.directory}/{pinned}")
        return pinned

    def unpin(self, pinned: str) -> None:
        _remove(f"{self.directory}/{pinned}")

    def restore(self) -> None:
        """Makes again the directories that are its own, if somebody has removed them."""

    def before_commit(self) -> None:
        """Makes safe what the commit will name."""

    def after_commit(self, needed: Container[str]) -> None:
        """A file that is `needed`, as the argument of a live job, goes once it no longer is."""
        while self._discarded:
            self._unwanted.update(name for name, _ in self._discarded.pop().files())
        for name in (
            [each for each in self._unwanted if each not in needed] if self._unwanted else ()
        ):
            self._unwanted.remove(name)
            _remove(f"{self.directory}/{name}")

    def remove_unneeded(self, is_needed: Callable[[str], bool]) -> Iterator[None]:
        """A step at a time."""
        for count, name in enumerate(os.listdir(self.directory), 1):
            if re.fullmatch(r"[0-9a-f-]+(\.[a-z]+)+", name) and not is_needed(name):
                _remove(f"{self.directory}/{name}")
            if count % 200 == 0:
                yield


class PersistentValueStore(ValueStore):
    def __init__(self, directory: str, incoming: str) -> None:
        """Clients write into `incoming`, and remove what they wrote."""
        super().__init__(directory, f"{os.path.dirname(directory)}/fetched")
        self._incoming = incoming
        self._has_new_links = False
        # From the first `restore` on. While it is open, no new directory gets its inode number.
        self._fd: int | None = None

    def restore(self) -> None:
        """The arguments of live clients are in both directories, so queued jobs get theirs back."""
        with suppress(OSError):
            make_directory(self._incoming)
            make_directory(self.directory)
            if self._fd and os.path.samestat(os.stat(self.directory), os.fstat(self._fd)):
                return
            for name in os.listdir(self._incoming):
                with suppress(FileExistsError, FileNotFoundError):
                    if name.endswith(".argument"):
                        os.link(f"{self._incoming}/{name}", f"{self.directory}/{name}")
            earlier, self._fd = self._fd, os.open(self.directory, os.O_RDONLY)
            if earlier:
                os.close(earlier)
            self._has_new_links = True

    def keep_inputs(self, task: Task, context: Context, options: Options) -> None:
        self.keep(inputs(task, context, options))

    def keep(self, files: list[File]) -> None:
        for name, _ in files:
            if not os.path.exists(f"{self.directory}/{name}"):
                make_directory(self.directory)
                try:
                    os.link(f"{self._incoming}/{name}", f"{self.directory}/{name}")
                except FileNotFoundError:
                    raise OSError(f"one of its values was removed from {self._incoming}") from None
                self._has_new_links = True
                if value_files.remote_owner(name) is not None:  # who cannot remove it
                    _remove(f"{self._incoming}/{name}")
            if name.endswith(".file"):  # named by its content, so no one client's to remove
                _remove(f"{self._incoming}/{name}")

    def remove_upload(self, name: str) -> None:
        _remove(f"{self._incoming}/{name}")

    def must_receive(self, outcome: Outcome) -> bool:
        return True

    def receive(self, outcome: Outcome, cwd: str, job: int, context: Context) -> str:
        for name, size in outcome.files():
            try:
                if _sync(f"{self.directory}/{name}") < size:
                    return f"{name} was cut short"
            except FileNotFoundError:
                return f"{name} was removed from {self.directory}"
            except OSError as error:
                return f"{name}: {error.strerror}"
        with suppress(OSError):  # not every file system syncs directories
            _sync(self.directory)
        return super().receive(outcome, cwd, job, context)

    def release_after_commit(self, outcome: Outcome) -> None:
        """A later client may read them."""

    def pin(self, name: str) -> str:
        return name

    def unpin(self, pinned: str) -> None:
        pass

    def before_commit(self) -> None:
        if self._fd and not os.path.isdir(self.directory):  # a job that starts may write there
            self.restore()
        if self._has_new_links:
            with suppress(OSError):
                _sync(self.directory)
            self._has_new_links = False

    def remove_unneeded(self, is_needed: Callable[[str], bool]) -> Iterator[None]:
        """Also what dead clients left."""
        self.restore()
        yield from super().remove_unneeded(is_needed)
        for name in os.listdir(self._incoming):
            writer, path = re.match(r"(\d+)-(\d+)-", name), f"{self._incoming}/{name}"
            with suppress(FileNotFoundError):
                if writer:
                    is_left = not is_alive(Process(int(writer[1]), int(writer[2])))
                else:
                    is_old = os.path.getmtime(path) < time.time() - _UNCLAIMED_S
                    is_left = is_old and not (name.endswith(".argument") and is_needed(name))
                if is_left:
                    os.unlink(path)
