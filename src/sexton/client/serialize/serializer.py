"""Turns a pool's calls and commands into submits, with all that must travel with them."""

import os
import traceback
from collections.abc import Callable
from typing import Any

from msgspec import structs

from sexton.client.serialize.pickler import Pickler, Shared
from sexton.client.serialize.pool_context import PoolContext, WorkerOptions
from sexton.client.transports.base import Transport
from sexton.client.uploads import Uploader
from sexton.model import units
from sexton.model.jobs import Options, Value
from sexton.model.tasks import Call, Task, Unsendable
from sexton.store.client_store import ValueRef, files_within
from sexton.worker import current

Function = tuple[Value, bool, ValueRef | None] | Unsendable


def _unsendable(what: str, error: Exception, hint: str = "") -> Unsendable:
    notes = [hint] * bool(hint) + getattr(error, "__notes__", [])[-1:]
    summary = "; ".join([f"{type(error).__name__}: {str(error)[:500]}", *notes])
    trace = "".join(traceback.format_exception(error))[-(32 << 10) :]
    text = f"its {what} could not be pickled: {units.printable(summary)}\n{trace}"
    return Unsendable(text.encode(errors="backslashreplace").decode())


class Serializer:
    def __init__(self, transport: Transport, workers: WorkerOptions, *, is_nested: bool) -> None:
        self._store = transport.store
        self._pickler = Pickler(self._store, workers.import_main)
        self._uploader = Uploader(self._store)
        self.context = PoolContext(transport, workers, self._pickler, is_nested=is_nested)

    def share(self, value: object) -> Shared:
        ref = self._pickler.dump(value, inline_bytes=0)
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

    def _blame_argument(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        for name, value in (*enumerate(args, 1), *kwargs.items()):
            try:
                self._pickler.dump(value)
            except Exception:
                return f"see argument {name!r}, a {type(value).__name__}"
        return ""

    def call(
        self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Task, object]:
        """Also returns what keeps its files."""
        if isinstance(function, Unsendable):
            return function, None
        try:
            arguments, ref = self._pickler.arguments(args, kwargs)
        except Exception as error:
            return _unsendable("arguments", error, self._blame_argument(args, kwargs)), None
        code, reusable, holder = function
        call = Call(code, arguments, reusable)
        if ref or holder:
            self.context.note_import()
            if (ref and ref.shared) or (holder and holder.shared):
                call.shared = files_within(ref, holder)
        return call, (holder, ref, self.context.holds)

    def with_files(self, given: Options, paths: tuple[bytes, ...]) -> tuple[Options, object]:
        files, held = self._uploader.gather(paths, given.cwd or os.getcwdb())
        return structs.replace(given, files=files), held
