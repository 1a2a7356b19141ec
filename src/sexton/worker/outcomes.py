"""Stores a call's result or exception. The script's definitions arrive as the client's own."""

import io
import os
import pickle
import sys
import traceback
import weakref
from contextlib import suppress
from typing import Any

from sexton.contain import shortage
from sexton.script import modules, rebuild, reducers
from sexton.wire import values

_NONE = pickle.dumps(None)
_CONTAINERS = (tuple, list, dict)
_MAX_CHARACTERS = 64 << 10
_NO_TERMINAL = "a worker has no terminal for a debugger; debug with sexton.Pool(inline=True)"
# A definition may bring large globals with it, which a result takes along only into a journal.
_MAX_DEFINITION_BYTES = 16 << 10
are_durable = True
_pickles = weakref.WeakKeyDictionary[Any, bytes | None]()


class Failure(Exception):
    """The call failed in sexton's code, not in the function. The cause is chained."""


def describe(error: BaseException) -> str:
    """The traceback, from the first frame that is the user's."""
    trace = error.__traceback__
    while trace and trace.tb_frame.f_globals.get("__package__") in (__package__, "sexton.script"):
        trace = trace.tb_next
    text = "".join(traceback.format_exception(type(error), error, trace))
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[: _MAX_CHARACTERS // 2]}\n[...]\n{text[-_MAX_CHARACTERS // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def refuse_breakpoint(*args: Any, **kwargs: Any) -> Any:
    if not os.environ.get("PYTHONBREAKPOINT"):  # which may name a remote debugger, or none
        raise RuntimeError(f"breakpoint() was reached, but {_NO_TERMINAL}")
    return sys.__breakpointhook__(*args, **kwargs)


def _explain(sentence: str, cause: BaseException) -> str:
    summary = "".join(traceback.format_exception_only(cause)).splitlines()[0][:1000]
    return f"{sentence}: {summary}\n{describe(cause)}"


def _by_value(definition: object) -> bytes | None:
    if definition not in _pickles:
        _pickles[definition], file = None, io.BytesIO()
        with suppress(Exception):  # a reader that has the script needs none
            reducers.BasePickler(file, 5).dump(definition)
            _pickles[definition] = file.getvalue()
    return _pickles[definition]


class ResultPickler(reducers.BasePickler):
    """Another client, or a job that has this one among its arguments, may lack the script."""

    def __init__(self, writer: values.Writer) -> None:
        super().__init__(writer, 5, writer.in_band)
        self._reducers = values.reducers.get()

    def reduce_object(self, obj: Any) -> Any:
        reduce = self._reducers.get(type(obj))
        return reduce(obj) if reduce else super().reduce_object(obj)

    def _by_name(self, definition: Any) -> Any:
        name = getattr(definition, "__qualname__", "")
        was_imported = definition.__module__ == "__mp_main__"
        is_the_clients = was_imported or definition in rebuild.received
        if not is_the_clients or modules.in_script(name) is not definition:
            return None
        pickled = _by_value(definition)
        if pickled and len(pickled) > _MAX_DEFINITION_BYTES and not are_durable:
            pickled = None
        return rebuild.own_definition, (rebuild.token_of(definition), name, pickled)

    def reduce_function(self, function: Any) -> Any:
        return self._by_name(function) or super().reduce_function(function)

    def reduce_class(self, cls: type) -> Any:
        return self._by_name(cls) or super().reduce_class(cls)


class _InBandWriter(values.Writer):
    def in_band(self, buffer: pickle.PickleBuffer) -> bool:
        return True


def pickle_in_band(value: object) -> bytes:
    writer = _InBandWriter()
    ResultPickler(writer).dump(value)
    return b"".join(writer.take().pieces)


def store(attempt: int, ok: bool, value: Any, blobs: str) -> tuple[bool, values.Stored | None, str]:
    """A failure comes with its traceback. One of ours has no value, and a sentence first."""
    if ok and value is None:
        return True, _NONE, ""
    if ok and values.are_plain(value if type(value) is tuple else [value]):
        return True, pickle.dumps(value), ""
    if ok and type(value) in _CONTAINERS and (plain := values.dump_plain(value)):
        return True, plain, ""
    if not ok and isinstance(value, Failure) and value.__cause__:
        return False, None, _explain(str(value), value.__cause__)
    if not ok and isinstance(value, ImportError):
        value.add_note(f"(on node {os.environ.get('SEXTON_NODE')})")
    if not ok and type(value).__name__ == "BdbQuit":
        value.args = (_NO_TERMINAL,)
    trace = "" if ok else describe(value)
    try:
        writer = values.Writer()
        pickler = ResultPickler(writer)
        pickler.dump(value)
        stored = shortage.retry(values.store, writer.take(), blobs, lambda: f"{attempt}.result")
        return ok, stored, trace
    except BaseException as error:
        what = "its result" if ok else f"its exception, a {type(value).__name__},"
        text = _explain(f"{what} could not be pickled", error) + trace
        return False, None, text.encode(errors="backslashreplace").decode()
