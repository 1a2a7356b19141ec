"""The files that SEXTON_RESULT names. Each attempt has its own, which only its job creates.

So nothing that a job leaves running can write into the next one's. They lie in the run directory
itself, which keepers and workers put back before each job if a cleaner has removed it.
"""

import os
import stat
from contextlib import suppress
from functools import partial

from msgspec import structs

from sexton.agent.keeper_handle import NodeConfig
from sexton.contain import scratch
from sexton.model.jobs import MAX_RESULTS_BYTES, Outcome


class SlotResultFiles:
    def __init__(self, node: NodeConfig, mark: str) -> None:
        self._loop = node.loop
        self.prefix = os.fsencode(f"{node.run_dir}/result-{mark}-")  # the attempt's id follows

    def path(self, attempt: int) -> bytes:
        return b"%s%d" % (self.prefix, attempt)

    def first_among(self, attempts: range) -> int | None:
        """The first of these attempts that has left one."""
        directory, start = os.path.split(self.prefix)
        try:
            ends = [name[len(start) :] for name in os.listdir(directory) if name.startswith(start)]
        except OSError:  # so each is looked for alone
            return attempts.start
        return min((int(e) for e in ends if e.isdigit() and int(e) in attempts), default=None)

    def take(self, attempt: int, outcome: Outcome) -> Outcome:
        """Moves what the attempt has left into its outcome."""
        path = self.path(attempt)
        if not os.access(path, os.F_OK, follow_symlinks=False):  # quicker than an exception
            return outcome
        try:
            if stat.S_ISREG(os.lstat(path).st_mode):
                outcome = structs.replace(outcome, results=_read(path))
            else:
                outcome = structs.replace(outcome, results_error="it is not a regular file")
        except (FileNotFoundError, NotADirectoryError):
            return outcome
        except OSError as error:
            outcome = structs.replace(outcome, results_error=f"it cannot be read: {error.strerror}")
        self._remove(path)
        return outcome

    def remove_late(self) -> None:
        """A worker's thread may have written to the path of a call that was over."""
        directory, start = os.path.split(self.prefix)
        with suppress(OSError):
            for name in os.listdir(directory):
                if name.startswith(start):
                    self._remove(os.path.join(directory, name))

    def _remove(self, path: bytes) -> None:
        try:
            os.unlink(path)
        except OSError:  # a directory, which may be large
            self._loop.in_thread(partial(scratch.remove, os.fsdecode(path)), lambda _: None)


def _read(path: bytes) -> bytes:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        return file.read(MAX_RESULTS_BYTES + 1) or b""
