"""The files that a remote node has fetched. Many jobs may share one, so a few are kept a while."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from sexton.model.jobs import File
from sexton.store.transfer import Fetcher

_MAX_UNUSED_BYTES = 1 << 30
_MAX_UNUSED = 64


class NodeCache:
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
