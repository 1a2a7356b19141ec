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

from sexton.contain.directories import make_directory
from sexton.contain.process import identify
from sexton.model.jobs import File, Outcome, Value, files_among
from sexton.model.tasks import values_of
from sexton.store.reused import ReusedFiles
from sexton.wire import value_files

if TYPE_CHECKING:
    from sexton.store.mapped import MappedValue
    from sexton.wire.values import Pickled

# What the smallest pipe holds. A keeper writes this much to a command without waiting.
_INLINE_INPUT = 4096
_PIECE_BYTES = 1 << 18
# A result or an output of this size stays on the disk until it is asked for.
LARGE_BYTES = 1 << 20


class ValueRef:
    """A value on its way to a job. With `directory`, its file there goes when this object does."""

    shared: "Sequence[ValueRef]" = ()  # its parts, and the shared values that it refers to
    globals: Sequence[str] = ()  # of the script, which functions in it read
    jobs: Sequence[Any] = ()  # that stand in it for their results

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


def _new_name(reused: bool = False) -> str:
    """It names this process, so that the files of a dead client can be recognized."""
    pid, start = identify(os.getpid())
    return f"{pid}-{start}-{os.urandom(12).hex()}{value_files.REUSED if reused else '.argument'}"


class ResultFiles:
    """What it takes to read how a job ended."""

    def __init__(self, open_file: Callable[[File], BinaryIO]) -> None:
        self.open = open_file

    @cached_property
    def load(self) -> Callable[[Value], Any]:
        """Unpickles a result. It is made once, as an import in each call costs a microsecond."""
        from sexton.wire import values

        return partial(values.load_result, self.open)

    def load_all(self, pickles: list[bytes]) -> list[Any]:
        import pickle

        from sexton.wire.values import KEEP_OWN_CLASSES

        is_plain = KEEP_OWN_CLASSES.name not in b"".join(pickles)
        return list(map(pickle.loads if is_plain else self.load, pickles))

    def close(self) -> None:
        """Nothing more will be read."""

    def read(self, output: Sequence[Value]) -> bytes:
        return b"".join(each if isinstance(each, bytes) else self._read(each) for each in output)

    def _read(self, file: File) -> bytes:
        with self.open(file) as opened:
            return opened.read(file[1])

    def pieces(self, output: Iterable[Value]) -> Iterator[bytes]:
        for value in output:
            if isinstance(value, bytes):
                yield value
            else:
                with self.open(value) as file:
                    yield from iter(partial(file.read, _PIECE_BYTES), b"")


def _open_among(directories: Sequence[str], file: File) -> BinaryIO:
    for directory in directories:
        with suppress(FileNotFoundError):
            return open(f"{directory}/{file[0]}", "rb")
    raise value_files.removed(directories[0])


def _open_mapped(mapped: "dict[str, MappedValue]", file: File) -> BinaryIO:
    return mapped[file[0]].open()


class _HeldFiles(ResultFiles):
    """Those of one job, whatever becomes of their names."""

    def __init__(self, mapped: "dict[str, MappedValue]") -> None:
        super().__init__(partial(_open_mapped, mapped))
        self._mapped = mapped

    def close(self) -> None:
        """Frees their space now, as the traceback of a failed read would hold on to it."""
        for each in self._mapped.values():
            each.close()


class ClientStore(ResultFiles):
    """The journal owns the files that it names, so each is on the disk before it is submitted.

    `wire.values` is imported only where it is used, as the command line needs no cloudpickle.
    """

    swept_directory: str | None = None  # one that is removed even if this client is killed
    is_temporary = False

    def __init__(self, directory: str, incoming: str) -> None:
        """Results are found in `directory`, and arguments are put in `incoming`."""
        super().__init__(partial(_open_among, (directory, incoming)))
        self.directory = directory
        self.reused = ReusedFiles(incoming, self._make_directory, watch=self.is_temporary)
        self._incoming = incoming
        self._is_closed = False

    def close(self) -> None:
        """From now on nothing is written, as that would make a removed directory again."""
        self._is_closed = True
        self.reused.close()

    def remove_copies(self) -> None:
        """At the client's exit, once its submits have arrived: of what the service has its own."""

    def _make_directory(self) -> None:
        if self._is_closed:
            raise FileNotFoundError("the pool is shut down")
        make_directory(self._incoming, parents=self.is_temporary)

    def _name_to_write(self, reused: bool) -> str:
        self._make_directory()
        return _new_name(reused)

    def put_bytes(
        self, data: memoryview, inline_bytes: int = _INLINE_INPUT, *, reused: bool = False
    ) -> ValueRef:
        """A value that is `reused` by later jobs is written again if its file is removed."""
        from sexton.wire import values

        if data.nbytes <= inline_bytes:
            return ValueRef(bytes(data))
        return self._argument(values.write(self._incoming, self._name_to_write(reused), [[data]]))

    def put_pickle(
        self, pickled: "Pickled", inline_bytes: int, last: ValueRef | None, *, reused: bool
    ) -> ValueRef:
        """Returns `last` if its file already holds this pickle."""
        from sexton.wire import values

        if last:
            self.reused.check()
            if values.is_stored_as(pickled, f"{self._incoming}/{last.value[0]}"):
                return last
        name = partial(self._name_to_write, reused)
        return self._argument(values.store(pickled, self._incoming, name, inline_bytes))

    def _argument(self, value: Value) -> ValueRef:
        ref = ValueRef(value, self._incoming)
        if isinstance(value, tuple):
            self._sync(f"{self._incoming}/{value[0]}")
            if value[0].endswith(value_files.REUSED):
                self.reused.add(ref, value)
        return ref

    def put_file(self, source: bytes) -> ValueRef:
        """The copy is named by its content, so that it is stored and sent only once."""
        digest, temporary = (
            blake2b(digest_size=20),
            f"{self._incoming}/{self._name_to_write(False)}",
        )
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

    def hold(self, outcome: Outcome) -> ResultFiles | None:
        """A large result or output, to be read later. None if it is to be read now."""
        files = outcome.files() if outcome.value is None else files_among(outcome.value)
        if not files or sum(size for _, size in files) < LARGE_BYTES:
            return None
        from sexton.store.mapped import MappedValue

        mapped = {}
        try:
            for file in files:
                with self.open(file) as opened:
                    mapped[file[0]] = MappedValue(opened, file[1])
        except OSError:
            return None
        return _HeldFiles(mapped)

    def take_output(self, output: Iterable[Value]) -> Iterator[bytes]:
        """What `keep_output` kept, in pieces. It can be taken once."""
        for value in output:
            if isinstance(value, bytes):
                yield value
                continue
            try:
                with self._open_kept(value) as file:
                    yield from iter(partial(file.read, _PIECE_BYTES), b"")
            except FileNotFoundError:
                if not self._is_closed:  # or else it went with a killed controller, as is reported
                    raise

    def find_file(self, file: File) -> ValueRef | None:
        """One that `put_file` made, if it is still there."""
        places = (self.directory, self._incoming)
        return ValueRef(file) if any(os.path.exists(f"{at}/{file[0]}") for at in places) else None

    def keep_output(self, outcome: Outcome) -> None:
        """Makes a job's files outlast `release`, for `take_output`. A journal does so anyway."""

    def release(self, outcome: Outcome) -> None:
        """The client has read a job's files. A journal keeps them until the job is forgotten."""

    def retain(self, outcome: Outcome) -> tuple[ValueRef, ...]:
        """In place of `release`, for a job that is `done` and may become another's argument."""
        return ()

    def _sync(self, path: str) -> None:
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    def _file_ref(self, file: File) -> ValueRef:
        return ValueRef(file)  # other clients may send the same one, so the controller removes it

    def _open_kept(self, file: File) -> BinaryIO:
        return self.open(file)


class TemporaryClientStore(ClientStore):
    """With no journal, the client removes each file as soon as it has no more use for it."""

    is_temporary = True

    def __init__(self, directory: str) -> None:
        super().__init__(directory, directory)
        self.swept_directory = directory
        self._files = weakref.WeakValueDictionary[str, ValueRef]()

    def find_file(self, file: File) -> ValueRef | None:
        return self._files.get(file[0]) if super().find_file(file) else None

    def keep_output(self, outcome: Outcome) -> None:
        for name, _ in outcome.files():
            try:
                os.rename(f"{self.directory}/{name}", f"{self.directory}/{name}.kept")
            except FileNotFoundError:
                raise value_files.removed(self.directory) from None

    def release(self, outcome: Outcome) -> None:
        for name, _ in outcome.files():
            _remove(f"{self.directory}/{name}")

    def retain(self, outcome: Outcome) -> tuple[ValueRef, ...]:
        values = values_of(outcome)
        for name, _ in set(outcome.files()).difference(files_among(*values)):
            _remove(f"{self.directory}/{name}")
        return tuple(ValueRef(each, self.directory) for each in values)

    def as_argument(self, file: File) -> File:
        """A second name for a result, under which it may be uploaded."""
        name = self._name_to_write(False)
        with suppress(FileNotFoundError):  # its job then fails, and says so
            os.link(f"{self.directory}/{file[0]}", f"{self.directory}/{name}")
        return name, file[1]

    def write_piece(self, name: str, offset: int, data: bytes) -> None:
        """For a file that arrives over the connection, in order."""
        if not offset:
            self._make_directory()
        path = f"{self.directory}/{name}"
        # If its beginning has been removed it stays missing, and its reader says so.
        with suppress(FileNotFoundError), open(path, "r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(data)

    def _sync(self, path: str) -> None:
        """Nothing here has to outlive a crash."""

    def _file_ref(self, file: File) -> ValueRef:
        ref = self._files[file[0]] = self._files.get(file[0]) or ValueRef(file, self.directory)
        return ref

    def _open_kept(self, file: File) -> BinaryIO:
        opened = self.open((f"{file[0]}.kept", file[1]))
        os.unlink(opened.name)
        return opened
