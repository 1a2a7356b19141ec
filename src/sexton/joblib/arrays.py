"""How the arrays in one `Parallel`'s batches leave the client.

Maps go as references to their files, and large arrays as references to temporary files. A node
that cannot use such a file fails the batch before any of its calls has begun. The batch is then
sent again, and from then on a copy goes with each reference.
"""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from sexton.client.errors import JobError
from sexton.client.job import Job
from sexton.client.pool import Pool
from sexton.contain import rundir
from sexton.contain.directories import make_directory
from sexton.joblib import maps
from sexton.joblib.pools import runner_of
from sexton.store.client_store import remove_with
from sexton.wire import values

_MODES = {"readonly": "r", "readwrite": "r+", "write": "w+", "copyonwrite": "c"}


class DefaultMode(str):
    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


class BatchSubmit:
    """One submit of a batch. It holds what its job needs."""

    def __init__(self, has_copies: bool) -> None:
        self.id = os.urandom(8).hex()
        self.has_copies = has_copies
        self.held: list[object] = []
        self.writable: list[Any] = []  # the client's maps of which copies went along

    def lacked_a_file(self, job: Job[Any]) -> bool:
        """Only a reference that could not be followed puts this submit's id into an error."""
        if self.has_copies or not self.held or job.cancelled():
            return False
        error = job.exception()
        return isinstance(error, JobError) and self.id in f"{error} {error.__cause__}"

    def apply(self, writes: list[maps.Write]) -> None:
        for number, fields, mask, changed in writes:
            target = self.writable[number]
            for name in fields:
                target = target[name]
            target[mask] = changed


class _KnownArray:
    """What has been made for one array. It lasts while the array or a job that uses it does."""

    def __init__(self, array: Any, forget: Any) -> None:
        self.array = weakref.ref(array, forget)
        self.file: maps.MappedFile | None = None
        self.is_examined = False
        self.shared: object = None


class ArraySender:
    def __init__(self, pool: Pool, settings: dict[str, Any]) -> None:
        self.sends_copies = False
        self._pool = pool
        self._parent_folder = settings.get("temp_folder") or os.environ.get("JOBLIB_TEMP_FOLDER")
        mode = settings.get("mmap_mode")
        # Unless "r" was asked for, a call may change a large argument just as it may a small one.
        self._mode = "c" if isinstance(mode, DefaultMode) else _MODES.get(mode or "", mode)
        self._max_nbytes = settings.get("max_nbytes")
        self._known: dict[int, _KnownArray] = {}
        self._folder = ""
        self._folder_lock: int | None = None
        self._names = count()

    @contextmanager
    def reducing(self) -> Iterator[BatchSubmit]:
        sent = BatchSubmit(self.sends_copies)
        token = values.reducers.set(dict.fromkeys(maps.ARRAY_TYPES, partial(self._reduce, sent)))
        try:
            yield sent
        finally:
            values.reducers.reset(token)

    def _reduce(self, sent: BatchSubmit, array: Any) -> Any:
        root = maps.root_of(array)
        if root is not None:
            known = self._track(sent, root)
            if not known.is_examined and (path := maps.path_of(root)):
                known.file = maps.MappedFile(path, root, root.mode, root.offset, temporary=False)
            view, kind, writeable = maps.view_in(root, array), type(array), array.flags.writeable
        elif self._is_large(array):
            known = self._track(sent, array)
            known.file = known.file or self._write(array, known)
            view, kind, writeable = None, maps.MEMMAP, self._mode != "r"
        else:
            return array.__reduce_ex__(5)
        known.is_examined = True
        if known.file and not sent.has_copies:
            message = f"this node cannot map {known.file.path!r}, so batch {sent.id} needs a copy"
            return maps.rebuild, (known.file, view, message)
        if root is not None and writeable:  # as it is now, since other calls write to it
            copy = maps.Copy(_PlainCopy(array), kind, True, sent.id, len(sent.writable))
            sent.writable.append(array)
        else:
            copy = maps.Copy(self._share(sent, array), kind, writeable)
        return maps.rebuild, (known.file, view, copy)

    def _is_large(self, array: Any) -> bool:
        if self._mode is None or self._max_nbytes is None or array.dtype.hasobject:
            return False
        return bool(array.nbytes > max(0, self._max_nbytes))

    def _track(self, sent: BatchSubmit, array: Any) -> _KnownArray:
        key, all_known = id(array), self._known
        known = all_known.get(key)
        if known is None or known.array() is not array:
            known = all_known[key] = _KnownArray(array, lambda _: all_known.pop(key, None))
        sent.held.append(known)
        return known

    def _share(self, sent: BatchSubmit, array: Any) -> object:
        """A copy that crosses to each node only once."""
        if array.nbytes <= values.INLINE_BYTES:
            return _PlainCopy(array)
        known = self._track(sent, array)
        if known.shared is None:
            known.shared = self._pool.share(_PlainCopy(array))
        return known.shared

    def _write(self, array: Any, known: _KnownArray) -> maps.MappedFile:
        path = f"{self._make_folder()}/{next(self._names)}.array"
        remove_with(known, path)
        return maps.write(array, path, str(self._mode))

    def _make_folder(self) -> str:
        """By default it is in a directory that is swept if this process is killed."""
        if self._folder:
            make_directory(self._folder, parents=True)  # a cleaner may have removed it
            return self._folder
        if parent := self._parent_folder or runner_of(self._pool).store.swept_directory:
            parent = os.path.abspath(os.path.expanduser(parent))
            os.makedirs(parent, 0o777 if self._parent_folder else 0o700, exist_ok=True)
            self._folder = tempfile.mkdtemp(prefix="joblib_memmapping_folder_", dir=parent)
        else:
            self._folder, self._folder_lock = rundir.create()
        return self._folder

    def forget(self) -> None:
        """Between two calls of a `Parallel`, its user may have changed any array."""
        self._known.clear()

    def close(self) -> None:
        self.forget()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        if self._folder_lock is not None:
            os.close(self._folder_lock)


class _PlainCopy:
    """Unpickles as a copy of its array, which is not mapped however large it is."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return maps.plain_copy(self._array).__reduce_ex__(5)
