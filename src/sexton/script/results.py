"""Pickles what a worker sends back. The script's functions and classes arrive as the client's."""

import io
import weakref
from contextlib import suppress
from typing import Any

from sexton.script import modules, rebuild
from sexton.script.reducers import BasePickler
from sexton.wire import values

_pickles = weakref.WeakKeyDictionary[Any, bytes | None]()


def _by_value(definition: object) -> bytes | None:
    if definition not in _pickles:
        _pickles[definition], file = None, io.BytesIO()
        with suppress(Exception):  # a reader that has the script needs none
            BasePickler(file, 5).dump(definition)
            _pickles[definition] = file.getvalue()
    return _pickles[definition]


class ResultPickler(BasePickler):
    def __init__(self, writer: values.Writer, has_other_readers: bool) -> None:
        """Readers other than the client that submitted the call may lack its script."""
        super().__init__(writer, 5, writer.in_band)
        self._has_other_readers = has_other_readers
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
        pickled = _by_value(definition) if self._has_other_readers else None
        return rebuild.own_definition, (rebuild.token_of(definition), name, pickled)

    def reduce_function(self, function: Any) -> Any:
        return self._by_name(function) or super().reduce_function(function)

    def reduce_class(self, cls: type) -> Any:
        return self._by_name(cls) or super().reduce_class(cls)
