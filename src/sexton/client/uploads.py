"""The `files` of a job. Each is named by its content, so that it is stored and sent only once."""

import os
import stat
from collections import deque
from collections.abc import Iterator
from typing import NoReturn

from sexton.model.jobs import MAX_FILES, MAX_FILES_BYTES, File, SentFile
from sexton.model.units import show_size
from sexton.store.client_store import ClientStore, ValueRef

_MAX_KNOWN = 2 * MAX_FILES


def _refuse(path: bytes, error: OSError) -> NoReturn:
    shown, where = os.fsdecode(path), os.uname().nodename
    raise type(error)(f"cannot send {shown!r} from {where}: {error.strerror}") from None


def _walk(given: bytes, base: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Names in the scratch directory, with their sources.

    A path below the job's directory keeps its place. Any other goes by its last part.
    """
    path = os.path.normpath(os.path.join(base, given))
    name = os.path.normpath(given)
    if os.path.isabs(name) or name.split(b"/")[0] == b"..":
        name = os.path.basename(path)
    if not os.path.isdir(path):
        yield name, path
        return
    for parent, _, names in os.walk(path, onerror=lambda error: _refuse(error.filename, error)):
        for each in sorted(names):
            source = os.path.join(parent, each)
            yield os.path.normpath(os.path.join(name, os.path.relpath(source, path))), source


class Uploader:
    def __init__(self, store: ClientStore) -> None:
        self._store = store
        self._files: dict[tuple[int, ...], File] = {}  # by what `stat` says of their sources
        self._recent: deque[list[ValueRef]] = deque(maxlen=4)  # the next job may want them too

    def gather(self, paths: tuple[bytes, ...], base: bytes) -> tuple[tuple[SentFile, ...], object]:
        """Also returns what keeps them. Raises OSError or ValueError."""
        sources: dict[bytes, tuple[bytes, os.stat_result]] = {}
        size = 0
        for name, source in (pair for given in paths for pair in _walk(given, base)):
            shown = repr(os.fsdecode(source))
            try:
                found = os.stat(source)
            except OSError as error:
                _refuse(source, error)
            if not stat.S_ISREG(found.st_mode):
                raise ValueError(f"cannot send {shown}: it is not a regular file")
            if sources.setdefault(name, (source, found))[0] != source:
                raise ValueError(f"cannot send {shown}: another file is also {os.fsdecode(name)!r}")
            size += found.st_size
            if size > MAX_FILES_BYTES or len(sources) > MAX_FILES:
                limit = f"{MAX_FILES:,} files and {show_size(MAX_FILES_BYTES)}"
                raise ValueError(f"cannot send {shown}: a job's files are limited to {limit}")
        held: list[ValueRef] = []
        files = tuple(
            (name, self._put(source, found, held), bool(found.st_mode & stat.S_IXUSR))
            for name, (source, found) in sources.items()
        )
        self._recent.append(held)
        return files, held

    def _put(self, source: bytes, found: os.stat_result, held: list[ValueRef]) -> File:
        identity = (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        known = self._files.get(identity)
        held.append(ref := (known and self._store.find_file(known)) or self._store.put_file(source))
        if len(self._files) > _MAX_KNOWN:
            self._files.clear()
        assert isinstance(ref.value, tuple)
        self._files[identity] = ref.value
        return ref.value
