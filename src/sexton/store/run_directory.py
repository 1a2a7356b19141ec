"""Keeps a run directory in being, although cleaners of /tmp may age it out or remove it."""

import fcntl
import os
from contextlib import suppress

from sexton.contain import rundir, shortage
from sexton.wire.loop import Callback, Loop, Timer

CHECK_S = 1.0
_TOUCH_S = 3600.0


class RunDirectory:
    def __init__(self, loop: Loop, path: str) -> None:
        self.path = path
        self.on_check: list[Callback] = []  # each puts its own files back, or raises OSError
        self.on_restored: list[Callback] = []  # once all of it had been removed
        self._loop = loop
        self._fds: list[int] = []
        self._hold()
        self._touched_at = loop.time()
        self._timer = Timer(loop)
        self._timer.set(CHECK_S, self._on_timer)

    def _hold(self) -> None:
        """systemd-tmpfiles ages out nothing below a directory that is locked."""
        with suppress(OSError):
            self._fds.append(os.open(self.path, os.O_RDONLY))
            fcntl.flock(self._fds[-1], fcntl.LOCK_SH | fcntl.LOCK_NB)

    def check(self) -> None:
        """Raises `shortage.Unavailable` for as long as it cannot be had."""
        try:
            if (lock := rundir.restore(self.path)) is not None:
                for fd in self._fds:
                    os.close(fd)
                self._fds = [lock]
                self._hold()
                for callback in self.on_restored:
                    self._loop.soon(callback)
            for callback in self.on_check:
                callback()
        except OSError as error:
            why = f"the directory {self.path} was removed, and cannot be made: {error.strerror}"
            raise shortage.Unavailable(why) from None

    def _on_timer(self) -> None:
        self._timer.set(CHECK_S, self._on_timer)
        with suppress(OSError):
            self.check()
        if self._loop.time() > self._touched_at + _TOUCH_S:
            self._touched_at = self._loop.time()
            self._loop.in_thread(self.touch, lambda _: None)

    def touch(self) -> None:
        """Other cleaners go by the times of files. Those that jobs make are left as they are."""
        for parent, directories, names in os.walk(self.path):
            directories[:] = [each for each in directories if each in ("spool", "blobs")]
            for name in (".", *names):
                with suppress(OSError):
                    os.utime(f"{parent}/{name}", follow_symlinks=False)
