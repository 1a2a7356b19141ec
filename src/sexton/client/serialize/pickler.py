"""Pickles calls at the moment of their submission, so later changes cannot reach them."""

import pickle
import threading
import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

from sexton.client.serialize.reusable import ReusablePickle
from sexton.model.jobs import Value, files_among
from sexton.model.units import show_size
from sexton.script import rebuild
from sexton.script.calls import CallPickler, Parts
from sexton.script.reducers import Reduced
from sexton.script.state import Dumped
from sexton.store.client_store import ClientStore, ValueRef
from sexton.wire import values
from sexton.worker.shared import load as load_shared

_MAX_FILES = 32
# A function this large is written once for a whole `map`, and not sent with every item.
_SHARED_BYTES = 4 << 10
_NO_ARGUMENTS = pickle.dumps(((), {}))

Args = tuple[Any, ...]
Keywords = dict[str, Any]
_FileKey = tuple[str, ...]


class Gathering(threading.local):
    """The stand-ins that this thread's pickler has met, and whose it is."""

    origin: ClientStore | None = None
    met: list[ValueRef]
    jobs: list[Any] | None = None  # only in a call's arguments


gathering = Gathering()


class OfAnotherPool(ValueError):
    def __init__(self, what: str) -> None:
        super().__init__(f"the arguments hold {what}, which is of another pool")


class Shared:
    """A stand-in for a large argument, which is pickled once and sent once to each node."""

    def __init__(self, ref: ValueRef, origin: ClientStore) -> None:
        assert isinstance(ref.value, tuple)
        self._ref = ref
        self._file = ref.value
        self._origin = origin

    @cached_property
    def digest(self) -> str:
        """For `cache=True`. The script's large variables and other shared values count too."""
        import hashlib

        files = files_among(self._file, *(each.value for each in self._ref.shared))
        hasher = hashlib.blake2b()
        for piece in self._origin.pieces(files):
            hasher.update(piece)
        return hasher.hexdigest()

    def __repr__(self) -> str:
        return f"<sexton shared value of {show_size(self._file[1])}>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[str, int]]:
        if gathering.origin is not self._origin:
            raise TypeError("a shared value can be given only to jobs of the pool that made it")
        gathering.met += [self._ref, *self._ref.shared]
        return load_shared, self._file


class Pickler:
    def __init__(self, store: ClientStore, import_main: bool) -> None:
        self._store = store
        self.calls = CallPickler(import_main)
        self._cached: ReusablePickle | None = None
        # The last file of each large variable, and of the function, which later calls may share.
        self._files: dict[_FileKey, ValueRef] = {}

    def _put(
        self, pickled: values.Pickled, inline_bytes: int, key: _FileKey | None, reused: bool
    ) -> ValueRef:
        last = self._files.get(key) if key else None
        ref = self._store.put_pickle(pickled, inline_bytes, last, reused=reused or bool(key))
        if key and ref is not last and isinstance(ref.value, tuple):
            self._files.pop(key, None)
            self._files[key] = ref
            if len(self._files) > _MAX_FILES:
                self._files.pop(next(iter(self._files)), None)
        return ref

    def dump(
        self,
        value: object,
        inline_bytes: int = values.INLINE_BYTES,
        role: Literal["function", "initializer", "shared"] | None = None,
        label: str = "",
        jobs: list[Any] | None = None,
    ) -> ValueRef:
        """The jobs that it meets are added to `jobs`. Without that, they cannot be pickled."""
        outer = dict(vars(gathering))
        gathering.origin, gathering.met, gathering.jobs = self._store, [], jobs
        try:
            parts = self.calls.pickle(value, is_initializer=role == "initializer", label=label)
            shared = gathering.met
        finally:
            vars(gathering).clear()
            vars(gathering).update(outer)
        key = ("", role) if role == "function" else None
        reused = bool(role or label)  # all but a call's arguments
        if len(parts.pickled) > 1 or parts.versions or parts.imported:
            pickled, held = self._join(parts, key, reused)
            ref = self._put(pickled, inline_bytes, key and (*key, "whole"), reused)
            shared += held
        else:
            ref = self._put(parts.pickled[0], inline_bytes, key, reused)
        if shared:
            ref.shared = list(dict.fromkeys(shared))
        ref.globals = parts.globals
        return ref

    def _join(
        self, parts: Parts, key: _FileKey | None, reused: bool
    ) -> tuple[values.Pickled, list[ValueRef]]:
        large, held = parts.large, []
        for at, pickled in enumerate(parts.pickled):
            own = tuple(large[: at + 1]) if at < len(large) else key if at == len(large) else None
            held.append(self._put(pickled, values.INLINE_BYTES, own, reused))
        for name, ref in zip(large, held, strict=False):
            if isinstance(ref.value, bytes):
                self.calls.large.pop(name, None)
            if name in parts.versions:  # a file keeps its name for as long as it has not changed
                parts.versions[name] = zlib.crc32(repr(ref.value).encode())
        what = [each.value for each in held], len(large), parts.versions, parts.imported
        return values.Pickled([pickle.dumps(Reduced(rebuild.parts, what))], []), held

    def function(self, function: Callable[..., Any]) -> tuple[Value, bool, ValueRef | None]:
        """The pickle, whether a worker may reuse what it loads from it, and what holds its file."""
        cached = self._cached
        if cached and cached.is_for(function):
            return cached.value, True, None
        ref = self.dump(function, _SHARED_BYTES, "function")
        whole = ref.value if isinstance(ref.value, bytes) and not ref.shared else None
        if whole and (cached := ReusablePickle.of(function, whole)):
            self._cached = cached
            return ref.value, True, None
        return ref.value, False, ref

    def setting(self, value: object, label: str) -> Dumped:
        ref = self.dump(value, label=label)
        if isinstance(ref.value, bytes):
            return Dumped(ref.value, ref, ref.globals)
        outer = ValueRef(pickled := pickle.dumps(Reduced(load_shared, ref.value)))
        outer.shared = [ref, *ref.shared]
        return Dumped(pickled, outer, ref.globals)

    def forget_function(self) -> None:
        """After a reload, a function that travelled by name may be its module's no longer."""
        self._cached = None

    def arguments(self, args: Args, kwargs: Keywords) -> tuple[Value, ValueRef | None]:
        if not (args or kwargs):
            return _NO_ARGUMENTS, None
        if values.are_plain((*args, *kwargs, *kwargs.values()) if kwargs else args):
            return pickle.dumps((args, kwargs)), None
        if plain := values.dump_plain((args, kwargs)):
            return plain, None
        jobs: list[Any] = []
        ref = self.dump((args, kwargs), jobs=jobs)
        ref.jobs = jobs
        return ref.value, ref
