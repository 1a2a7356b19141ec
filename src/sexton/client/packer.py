"""Turns a pool's calls and commands into submits, with all that must travel with them."""

import os
import traceback
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import structs

from sexton.client import options, parcels
from sexton.client.context import Surroundings
from sexton.client.parcels import Parcel
from sexton.client.pickling import Pickler
from sexton.client.sending import Sender
from sexton.client.sharing import Shared
from sexton.client.stack import Backend
from sexton.model import units
from sexton.model.jobs import Call, File, Options, Task, Unsendable, Value, files_among

Function = tuple[Value, bool, Parcel | None] | Unsendable


class Workers(NamedTuple):
    """How a pool's workers are set up."""

    initializer: Callable[..., object] | None = None
    initargs: Iterable[Any] = ()
    finalizer: Callable[[], object] | None = None
    max_tasks: int | None = None
    preload: Iterable[str] | str | None = None

    def checked(self) -> "Workers":
        for name in ("initializer", "finalizer"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a callable")
        if self.max_tasks is not None:
            if not isinstance(self.max_tasks, int):
                raise TypeError("max_tasks_per_child must be an integer")
            units.count("max_tasks_per_child", self.max_tasks, least=1, most=2**53)
        names = (self.preload,) if isinstance(self.preload, str) else tuple(self.preload or ())
        for name in names:
            if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))):
                raise ValueError(f"preload has {name!r}, but must have the names of modules")
        return self._replace(preload=names)


def _unsendable(what: str, error: Exception) -> Unsendable:
    summary = options.short_name(f"{type(error).__name__}: {error}")
    trace = "".join(traceback.format_exception(error))[-(32 << 10) :]
    text = f"its {what} could not be pickled: {summary}\n{trace}"
    return Unsendable(text.encode(errors="backslashreplace").decode())


def _shared(*those: Parcel | None) -> tuple[File, ...]:
    return tuple(files_among(*(each.value for one in those if one for each in one.shared)))


class Packer:
    def __init__(self, backend: Backend, workers: Workers) -> None:
        self._backend = backend
        self._pickler = Pickler(backend)
        self._sender = Sender(backend.incoming, backend.blobs, backend.durable)
        self._held: list[Parcel] = []  # what every call needs
        self._has_code = False
        self.surroundings = Surroundings(
            max_tasks=workers.max_tasks, pool=backend.owner, preload=workers.preload or ()
        )
        if workers.initializer or workers.finalizer:
            life = workers.initializer, tuple(workers.initargs), workers.finalizer
            try:
                self._held.append(parcel := self._pickler.parcel(life))
            except Exception as error:
                error.add_note("sexton could not pickle the pool's initializer or finalizer")
                raise
            self.surroundings.add(initializer=parcel.value, shared=_shared(parcel))

    def send_own_code(self, stacklevel: int) -> None:
        """For a pool whose calls may run on other machines. `stacklevel` is for its warnings."""
        if not self._has_code:
            from sexton.client import own_code

            with suppress(OSError):  # on a full disk the submit is refused too, and says so
                archive, limits = own_code.archive()
                if archive:
                    self._held.append(parcels.of_bytes(memoryview(archive), self._backend, 0))
                    self.surroundings.add(code=self._held[-1].value)
                self._has_code = True
                for text in limits:
                    warnings.warn(text, RuntimeWarning, stacklevel=stacklevel)

    def share(self, value: object) -> Shared:
        return Shared(self._pickler.parcel(value, inline_bytes=0), self._backend)

    def function(self, fn: Callable[..., Any]) -> Function:
        try:
            return self._pickler.function(fn)
        except Exception as error:
            return _unsendable("function", error)

    def call(
        self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Task, object]:
        """Also returns what keeps its files."""
        if isinstance(function, Unsendable):
            return function, None
        try:
            arguments, parcel = self._pickler.arguments(args, kwargs)
        except Exception as error:
            return _unsendable("arguments", error), None
        code, reusable, holder = function
        call = Call(code, arguments, reusable)
        if (parcel and parcel.shared) or (holder and holder.shared):
            call.shared = _shared(parcel, holder)
        return call, (holder, parcel, self._held)

    def with_files(self, given: Options, paths: tuple[bytes, ...]) -> tuple[Options, object]:
        files, held = self._sender.gather(paths, given.cwd or os.getcwdb())
        return structs.replace(given, files=files), held
