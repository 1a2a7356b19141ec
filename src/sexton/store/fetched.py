"""What jobs fetched for clients on other machines, kept until such a client has unpacked it."""

import os
from contextlib import suppress

import msgspec

from sexton.contain.directories import inode_of, make_directory
from sexton.model.jobs import Context, File
from sexton.protocol.client import Fetched
from sexton.store.state_dir import write_private

_NOTE = ".note"


def is_within_reach(context: Context, cwd: str) -> bool:
    """Whether what is written to `cwd` on this machine reaches the context's client."""
    if not context.host:
        return True
    return 0 < context.cwd_inode == inode_of(context.cwd) and inode_of(os.fsencode(cwd)) > 0


class KeptArchives:
    """Each is a file, with a note beside it that says whose it is."""

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.by_job: dict[int, tuple[Fetched, ...]] = {}  # in the order of their attempts
        with suppress(OSError):
            notes = [name for name in os.listdir(directory) if name.endswith(_NOTE)]
            for name in sorted(notes, key=lambda name: (len(name), name)):
                with suppress(OSError, msgspec.DecodeError), open(self._path(name), "rb") as file:
                    self._add(msgspec.msgpack.decode(file.read(), type=Fetched))

    def _path(self, name: str) -> str:
        return f"{self.directory}/{name}"

    def _add(self, fetched: Fetched) -> None:
        others = (each for each in self.by_job.get(fetched.job, ()) if each != fetched)
        self.by_job[fetched.job] = (*others, fetched)

    def keep(self, directory: str, file: File, job: int, host: str, cwd: bytes) -> None:
        """Blocks, and is safe to repeat. The archive is in `directory`. Raises OSError."""
        name = f"{job}-{file[0]}"
        fetched = Fetched(job, (name, file[1]), host, cwd)
        make_directory(self.directory)
        with suppress(FileExistsError):
            os.link(f"{directory}/{file[0]}", self._path(name))
        write_private(self._path(name + _NOTE), msgspec.msgpack.encode(fetched))
        self._add(fetched)

    def remove(self, job: int, name: str | None = None) -> None:
        """One of the job's, or all."""
        for each in self.by_job.pop(job, ()):
            if name not in (None, each.archive[0]):
                self._add(each)
                continue
            for suffix in (_NOTE, ""):
                with suppress(OSError):
                    os.unlink(self._path(each.archive[0] + suffix))
