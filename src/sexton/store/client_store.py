"""A client's side of the value store: where it puts large arguments, and finds large results.

A small value is its own bytes. A large one is a file, and no other code of a client knows its path.
"""

import os
import weakref
from _blake2 import blake2b
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, BinaryIO

from sexton.contain.process import identify
from sexton.model.jobs import File, Outcome, Value, files_among

if TYPE_CHECKING:
    from sexton.wire.values import Pickled

# What the smallest pipe holds. A keeper writes this much to a command without waiting.
_INLINE_INPUT = 4096
_PIECE_BYTES = 1 << 18


class ValueRef:
    """A value on its way to a job. With `directory`, its file there goes when this object does."""

    shared: "Sequence[ValueRef]" = ()  # its parts, and the shared values that it refers to
    globals: Sequence[str] = ()  # of the script, which functions in it read

    def __init__(self, value: Value, directory: str = "") -> None:
        self.value = value
        if directory and isinstance(value, tuple):
            remove_with(self, f"{directory}/{value[0]}").atexit = False


def files_within(*refs: ValueRef | None) -> tuple[File, ...]:
    return tuple(files_among(*(each.value for ref in refs if ref for each in ref.shared)))


def remove_with(holder: object, path: str) -> "weakref.finalize[..., Any]":
    """Removes the file once `holder` is gone, but not in a forked child."""
    return weakref.finalize(holder, _remove_in, os.getpid(), path)


def _remove_in(pid: int, path: str) -> None:
    if pid == os.getpid():
        _remove(path)


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def _new_name() -> str:
    """It names this process, so that the files of a dead client can be recognized."""
    pid, start = identify(os.getpid())
    return f"{pid}-{start}-{os.urandom(12).hex()}.argument"


class ClientStore:
    """The journal owns the files that it names, so each is on the disk before it is submitted.

    `wire.values` is imported only where it is used, as the command line needs no cloudpickle.
    """

    swept_directory: str | None = None  # one that is removed even if this client is killed

    def __init__(self, directory: str, incoming: str) -> None:
        """Results are found in `directory`, and arguments are put in `incoming`."""
        self.directory = directory
        self._incoming = incoming

    def put_bytes(self, data: memoryview, inline_bytes: int = _INLINE_INPUT) -> ValueRef:
        from sexton.wire import values

        if data.nbytes <= inline_bytes:
            return ValueRef(bytes(data))
        return self._argument(values.write(self._incoming, _new_name(), [[data]]))

    def put_pickle(self, pickled: "Pickled", inline_bytes: int, last: ValueRef | None) -> ValueRef:
        """Returns `last` if its file already holds this pickle."""
        from sexton.wire import values

        if last and values.is_stored_as(pickled, f"{self._incoming}/{last.value[0]}"):
            return last
        return self._argument(values.store(pickled, self._incoming, _new_name, inline_bytes))

    def _argument(self, value: Value) -> ValueRef:
        ref = ValueRef(value, self._incoming)
        if isinstance(value, tuple):
            self._sync(f"{self._incoming}/{value[0]}")
        return ref

    def put_file(self, source: bytes) -> ValueRef:
        """The copy is named by its content, so that it is stored and sent only once."""
        digest, temporary = blake2b(digest_size=20), f"{self._incoming}/{_new_name()}"
        try:
            with open(source, "rb") as original, open(temporary, "wb") as copy:
                while piece := original.read(_PIECE_BYTES):
                    digest.update(piece)
                    copy.write(piece)
                file = f"{digest.hexdigest()}.file", copy.tell()
            self._sync(temporary)
            os.replace(temporary, f"{self._incoming}/{file[0]}")
            return self._file_ref(file)
        finally:
            _remove(temporary)

    @cached_property
    def load(self) -> Callable[[Value], Any]:
        """Unpickles a result. It is made once, as an import in each call costs a microsecond."""
        from sexton.wire import values

        hook = values.KEEP_OWN_CLASSES
        return partial(values.load, directory=self.directory, hook=hook, copy=True)

    def open(self, file: File) -> BinaryIO:
        with suppress(FileNotFoundError):
            return open(f"{self.directory}/{file[0]}", "rb")
        return open(f"{self._incoming}/{file[0]}", "rb")

    def read(self, output: Iterable[Value]) -> bytes:
        return b"".join(each if isinstance(each, bytes) else self._read(each) for each in output)

    def _read(self, file: File) -> bytes:
        with self.open(file) as opened:
            return opened.read()

    def take_output(self, output: Iterable[Value]) -> Iterator[bytes]:
        """What `keep_output` kept, in pieces. It can be taken once."""
        for value in output:
            if isinstance(value, bytes):
                yield value
                continue
            # The file went with the directory if the controller was killed, which is reported.
            with suppress(FileNotFoundError), self._open_kept(value) as file:
                yield from iter(partial(file.read, _PIECE_BYTES), b"")

    def find_file(self, file: File) -> ValueRef | None:
        """One that `put_file` made, if it is still there."""
        places = (self.directory, self._incoming)
        return ValueRef(file) if any(os.path.exists(f"{at}/{file[0]}") for at in places) else None

    def keep_output(self, outcome: Outcome) -> None:
        """Makes a job's files outlast `release`, for `take_output`. A journal does so anyway."""

    def release(self, outcome: Outcome) -> None:
        """The client has read a job's files. A journal keeps them until the job is forgotten."""

    def _sync(self, path: str) -> None:
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    def _file_ref(self, file: File) -> ValueRef:
        return ValueRef(file)  # other clients may send the same one, so the controller removes it

    def _open_kept(self, file: File) -> BinaryIO:
        return self.open(file)


class TemporaryClientStore(ClientStore):
    """With no journal, the client removes each file as soon as it has no more use for it."""

    def __init__(self, directory: str) -> None:
        super().__init__(directory, directory)
        self.swept_directory = directory
        self._files = weakref.WeakValueDictionary[str, ValueRef]()

    def find_file(self, file: File) -> ValueRef | None:
        return self._files.get(file[0])

    def keep_output(self, outcome: Outcome) -> None:
        for name, _ in outcome.files():
            os.rename(f"{self.directory}/{name}", f"{self.directory}/{name}.kept")

    def release(self, outcome: Outcome) -> None:
        for name, _ in outcome.files():
            _remove(f"{self.directory}/{name}")

    def write_piece(self, name: str, offset: int, data: bytes) -> None:
        """For a file that arrives over the connection, in order."""
        with open(f"{self.directory}/{name}", "ab" if offset else "wb") as file:
            file.write(data)

    def _sync(self, path: str) -> None:
        """Nothing here has to outlive a crash."""

    def _file_ref(self, file: File) -> ValueRef:
        ref = self._files[file[0]] = self.find_file(file) or ValueRef(file, self.directory)
        return ref

    def _open_kept(self, file: File) -> BinaryIO:
        opened = self.open((f"{file[0]}.kept", file[1]))
        os.unlink(opened.name)
        return opened
