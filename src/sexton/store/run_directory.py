"""Keeps a run directory in being, although cleaners of /tmp may age it out or remove it."""

import errno
import fcntl
import os
from contextlib import suppress

from sexton.contain import rundir, shortage
from sexton.contain.directories import make_directory
from sexton.wire.loop import Callback, Loop, Timer

CHECK_S = 1.0
_TOUCH_S = 3600.0


def _hold(path: str) -> int:
    """systemd-tmpfiles ages out nothing below a directory that is locked."""
    if not os.path.lexists(path):
        make_directory(path)
    fd = os.open(path, os.O_RDONLY)
    with suppress(OSError):  # not every file system locks directories
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    return fd


class RunDirectory:
    def __init__(self, loop: Loop, path: str) -> None:
        self.path = path
        self.on_check: list[Callback] = []  # each puts its own files back, or raises OSError
        self.on_restored: list[Callback] = []  # once all of it had been removed
        self._loop = loop
        self._lock: int | None = None  # at first, whoever made the directory has that
        self._held = _hold(path)
        self._touched_at = loop.time()
        self._timer = Timer(loop)
        self._timer.set(CHECK_S, self._on_timer)

    def check(self) -> None:
        """Raises `shortage.Unavailable` for as long as it cannot be had."""
        try:
            self._restore()
            for callback in self.on_check:
                callback()
        except OSError as error:
            why = f"the directory {self.path} was removed, and cannot be made: {error.strerror}"
            raise shortage.Unavailable(why) from None

    def _restore(self) -> None:
        ours = os.fstat(self._held)
        if not (os.path.lexists(self.path) and os.path.samestat(os.lstat(self.path), ours)):
            make_directory(self.path)  # unless a keeper or a worker was quicker
            if os.lstat(self.path).st_uid != ours.st_uid:
                raise PermissionError(errno.EACCES, "another user has taken its name")
            held, self._held = self._held, _hold(self.path)
            os.close(held)
        if not os.path.exists(f"{self.path}/lock"):
            lock, self._lock = self._lock, rundir.take_lock(self.path)
            if lock is not None:
                os.close(lock)
            for callback in self.on_restored:
                self._loop.soon(callback)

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
