"""Turns a pool's calls and commands into submits, with all that must travel with them."""

import copy
import os
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

from msgspec import structs

from sexton.client.serialize.context import ContextCache
from sexton.client.serialize.pickler import Args, Keywords, OfAnotherPool, Pickler, Shared
from sexton.client.transports.base import Transport
from sexton.client.uploads import Uploader
from sexton.client.worker_options import WorkerOptions
from sexton.model import units
from sexton.model.jobs import File, Options, Value
from sexton.model.tasks import Call, Task, Unsendable
from sexton.script.state import ClientState
from sexton.store.client_store import ValueRef, files_within
from sexton.worker import current

Function = tuple[Value, bool, ValueRef | None] | Unsendable
# A context is sent and stored once for many jobs, so it may hold this much itself.
_INLINE = 256 << 10
_LARGE_ARRAY_BYTES = 4 << 20
_MANY_REPEATS = 10


class PoolContext:
    """How a pool's workers are set up, and what they need of the client."""

    def __init__(
        self, transport: Transport, workers: WorkerOptions, pickler: Pickler, *, is_nested: bool
    ) -> None:
        """Nested jobs get the context of their parent, so nothing is read for them."""
        self._store = transport.store
        self._workers = workers
        self._pickler = pickler
        self._state = None if is_nested else ClientState(pickler.setting)
        self._lock = threading.RLock()
        self._held: dict[str, ValueRef | None] = {}  # by the fields of the context that name them
        self._for_pilots: set[ValueRef] = set()
        self._stored: dict[str, bytes] = {}
        self.sent_generation: int | None = None  # of the user's modules, once they have been sent
        self._imports_script = False
        self._contexts = ContextCache(
            max_tasks=workers.max_tasks,
            pool=transport.owner,
            preload=workers.preload or (),
            private=transport.is_private,
            durable=transport.has_journal,
        )
        self.now = self._contexts.now
        self.holds: tuple[object, ...] = ()  # what keeps the files that every call needs
        self.refresh()
        self._pickle_initializer()

    def _pickle_initializer(self) -> None:
        workers = self._workers
        if workers.initializer or workers.finalizer:
            hooks = workers.initializer, workers.initargs, workers.finalizer
            try:
                self._hold("initializer", self._pickler.dump(hooks, role="initializer"))
            except Exception as error:
                error.add_note("sexton could not pickle the pool's initializer or finalizer")
                raise
        self.note_import()

    def _hold(self, field: str, ref: ValueRef | None) -> None:
        self._held[field] = ref
        settings: list[Any] = self._state.holders() if self._state else []
        self.holds = (*self._held.values(), *settings)
        files = files_within(self._held.get("initializer"), *settings)
        self._contexts.add(**{field: ref and ref.value}, shared=files)

    def refresh(self) -> None:
        """Brings the context up to date with the client's settings and code."""
        state = self._state
        if state is None or state.is_current():
            return
        with self._lock, suppress(OSError):  # on a full disk the submit is refused too, and says so
            state.refresh()
            self._pickler.forget_function()
            self._pickler.calls.objects.assigned = state.assigned
            for field, data in (("sources", state.sources), ("settings", state.settings)):
                if self._stored.get(field) != data:
                    self._hold(field, self._store.put_bytes(memoryview(data), _INLINE, reused=True))
                    self._stored[field] = data
            self._contexts.add(generation=state.generation)
            self.note_import()

    def note_import(self) -> None:
        """Once a call needs the script imported, all later ones get workers that have done so."""
        if self._pickler.calls.needs_script and not self._imports_script:
            self._contexts.add(imports_script=True)
            self._imports_script = True

    def restart(self) -> None:
        """Later calls get new workers, which import the files as they are now."""
        assert self._state
        with self._lock:
            self._state.reread_sources()
            self.refresh()
            self._pickle_initializer()

    def send_own_code(self, stacklevel: int) -> None:
        """For a pool whose calls may run on other machines. `stacklevel` is for its warnings."""
        if self._state and self.sent_generation != self._state.generation:
            from sexton.client import own_code

            with self._lock, suppress(OSError):
                archive, limits = own_code.archive()
                if archive:
                    self._hold("code", self._store.put_bytes(memoryview(archive), 0, reused=True))
                self.sent_generation = self._state.generation
                for text in limits:
                    warnings.warn(text, RuntimeWarning, stacklevel=stacklevel)

    def code_for_pilot(self) -> File | None:
        """The archive that was last sent. Its file stays for as long as this object does."""
        if ref := self._held.get("code"):
            self._for_pilots.add(ref)
        return self.now().code


def _unsendable(what: str, error: Exception, hint: str = "") -> Unsendable:
    notes = [hint] * bool(hint) + getattr(error, "__notes__", [])[-1:]
    summary = "; ".join([f"{type(error).__name__}: {str(error)[:500]}", *notes])
    trace = "".join(traceback.format_exception(error))[-(32 << 10) :]
    text = f"its {what} could not be pickled: {units.printable(summary)}\n{trace}"
    return Unsendable(text.encode(errors="backslashreplace").decode())


class _RepeatedArrays:
    """Points to `share`, once, when the same large array is pickled for job after job."""

    def __init__(self) -> None:
        self._counts: dict[int, int] | None = {}

    def note(self, arguments: Args) -> None:
        for value in arguments:
            with suppress(Exception):  # it is no array, or cannot be referred to weakly
                size = value.nbytes if hasattr(type(value), "nbytes") else 0
                if (counts := self._counts) is not None and size >= _LARGE_ARRAY_BYTES:
                    if id(value) not in counts:
                        weakref.finalize(value, counts.pop, id(value), 0).atexit = False
                    counts[id(value)] = counts.get(id(value), 0) + 1
            if self._counts and self._counts.get(id(value), 0) >= _MANY_REPEATS:
                self._counts = None
                warnings.warn(
                    f"the same {type(value).__name__} of {units.show_size(value.nbytes)} has been "
                    f"copied for {_MANY_REPEATS} jobs; pass pool.share(value) to copy it only once",
                    RuntimeWarning,
                    stacklevel=6,
                )


class Serializer:
    def __init__(self, transport: Transport, workers: WorkerOptions, *, is_nested: bool) -> None:
        self._store = transport.store
        self._pickler = Pickler(self._store, workers.import_main)
        self._uploader = Uploader(self._store)
        self._repeats = _RepeatedArrays()
        self.context = PoolContext(transport, workers, self._pickler, is_nested=is_nested)

    def pinned(self) -> Self:
        """A copy whose context stays as it is now, and which keeps that context's files."""
        other, now = copy.copy(self), self.context.now()
        other.context = copy.copy(self.context)
        other.context.now = lambda: now
        return other

    def share(self, value: object) -> Shared:
        ref = self._pickler.dump(value, inline_bytes=0, role="shared")
        self.context.note_import()
        return Shared(ref, self._store)

    def function(self, fn: Callable[..., Any]) -> Function:
        if current.is_importing_script:
            raise RuntimeError(
                "the script submits jobs as a worker imports it; "
                'submit them under `if __name__ == "__main__":`'
            )
        try:
            return self._pickler.function(fn)
        except Exception as error:
            return _unsendable("function", error)

    def _blame_argument(self, args: Args, kwargs: Keywords) -> str:
        for name, value in (*enumerate(args, 1), *kwargs.items()):
            try:
                self._pickler.dump(value, jobs=[])
            except Exception:
                return f"see argument {name!r}, a {type(value).__name__}"
        return ""

    def call(
        self, function: Function, args: Args, kwargs: Keywords
    ) -> tuple[Task, object, Sequence[Any]]:
        """Also returns what keeps its files, and the jobs among its arguments."""
        if isinstance(function, Unsendable):
            return function, None, ()
        try:
            arguments, ref = self._pickler.arguments(args, kwargs)
        except OfAnotherPool as error:
            raise ValueError(*error.args) from None
        except Exception as error:
            return _unsendable("arguments", error, self._blame_argument(args, kwargs)), None, ()
        code, reusable, holder = function
        call = Call(code, arguments, reusable)
        if ref or holder:
            self.context.note_import()
            if (ref and ref.shared) or (holder and holder.shared):
                call.shared = files_within(ref, holder)
        if ref and type(ref.value) is tuple:
            self._repeats.note((*args, *kwargs.values()))
        return call, (holder, ref, self.context.holds), ref.jobs if ref else ()

    def with_files(self, given: Options, paths: tuple[bytes, ...]) -> tuple[Options, object]:
        files, held = self._uploader.gather(paths, given.cwd or os.getcwdb())
        return structs.replace(given, files=files), held
