"""Puts back the files that many of a client's jobs need, after a cleaner has removed them."""

import os
import shutil
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from sexton.model.jobs import File

if TYPE_CHECKING:
    from sexton.store.mapped import MappedValue

_MAX_FILES = 4096  # the rest of the mappings are for results
_WATCH_S = 0.25


class ReusedFiles:
    def __init__(self, directory: str, make_directory: Callable[[], None], *, watch: bool) -> None:
        """With `watch` it looks by itself, for the sake of jobs that are queued."""
        self.files: dict[str, tuple[weakref.ref[object], MappedValue]] = {}  # the oldest first
        self._directory = directory
        self._make_directory = make_directory
        self._lock = threading.RLock()
        self._wants_watcher = watch
        self._watcher: threading.Thread | None = None
        self._closed = threading.Event()

    def add(self, holder: object, file: File) -> None:
        """For as long as `holder` lives. Past a limit, or in a shortage, it does without."""
        files, (name, size) = self.files, file
        with self._lock, suppress(OSError, RuntimeError):
            if len(files) < _MAX_FILES and not self._closed.is_set():
                files[name] = (
                    weakref.ref(holder, lambda _: files.pop(name, None)),
                    self._map(name, size),
                )
                if self._wants_watcher and not self._watcher:
                    watcher = threading.Thread(target=self._watch, name="sexton files", daemon=True)
                    watcher.start()
                    self._watcher = watcher

    def _map(self, name: str, size: int) -> "MappedValue":
        from sexton.store.mapped import MappedValue

        with open(f"{self._directory}/{name}", "rb") as file:
            return MappedValue(file, size)

    def check(self) -> None:
        """Cheap, as it looks at the others only if the oldest is gone."""
        with suppress(StopIteration, RuntimeError):  # the last one has just been let go
            if not os.path.exists(f"{self._directory}/{next(iter(self.files))}"):
                self._restore()

    def _watch(self) -> None:
        spent_s = 0.0
        while not self._closed.wait(max(_WATCH_S, 100 * spent_s)):
            began = time.thread_time()
            missing = [n for n in list(self.files) if not os.path.exists(f"{self._directory}/{n}")]
            spent_s = time.thread_time() - began
            if missing:
                self._restore()

    def _restore(self) -> None:
        with self._lock:
            for name, (ref, mapped) in self.files.copy().items():
                path, holder = f"{self._directory}/{name}", ref()
                if holder is not None and not os.path.exists(path):
                    with suppress(OSError):  # the next look tries again
                        self._write(path, mapped)
                        self.files[name] = ref, self._map(name, mapped.size)

    def _write(self, path: str, mapped: "MappedValue") -> None:
        self._make_directory()
        try:
            with mapped.open() as source, open(f"{path}.part", "wb") as file:
                shutil.copyfileobj(source, file)
                file.flush()
                os.fsync(file.fileno())
            os.rename(f"{path}.part", path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(f"{path}.part")

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self.files.clear()
        if self._watcher:
            self._watcher.join()
