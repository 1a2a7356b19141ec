"""Pickles calls at the moment of their submission, so later changes cannot reach them."""

import pickle
import sys
import weakref
from collections.abc import Callable
from operator import is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from sexton.client.parcels import Parcel, new_name
from sexton.client.sharing import gathering
from sexton.client.stack import Backend
from sexton.model.jobs import Value
from sexton.wire import values

_MOST_PARTS = 64
# A function this large is written once for a whole `map`, and not sent with every item.
_SHARED_BYTES = 4 << 10
_NO_ARGUMENTS = pickle.dumps(((), {}))
_ABSENT = object()


def _global_names(code: CodeType) -> list[str]:
    """Attribute names come along, which does no harm."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _global_names(each))]


def _parts(function: FunctionType, names: list[str]) -> list[object]:
    """All that goes into a function's pickle and can be replaced."""
    found = function.__globals__.get
    return [function.__code__, function.__defaults__, *[found(name, _ABSENT) for name in names]]


class _Frozen:
    """The pickle of a function that refers to nothing changeable, while that stays so.

    Pickling a script's function takes longer than all else that a submit does.
    """

    def __init__(self, function: FunctionType, value: bytes) -> None:
        self.function = weakref.ref(function)
        self.value = value
        self._names = _global_names(function.__code__)
        self._parts = _parts(function, self._names)
        self._modules = len(sys.modules)  # submodules that are imported here are imported there

    @staticmethod
    def is_plain(function: FunctionType) -> bool:
        return not (function.__closure__ or function.__kwdefaults__ or vars(function))

    def is_possible(self) -> bool:
        _, defaults, *referred = self._parts
        return len(referred) <= _MOST_PARTS and all(
            type(part) in values.ATOMS or part is _ABSENT or _is_imported(part)
            for part in (*referred, *(defaults if isinstance(defaults, tuple) else ()))
        )

    def holds(self, function: FunctionType) -> bool:
        return (
            len(sys.modules) == self._modules
            and all(map(is_, _parts(function, self._names), self._parts))
            and self.is_plain(function)
        )


def _is_imported(part: object) -> bool:
    return (
        isinstance(part, ModuleType)
        and part.__name__ != "__main__"
        and sys.modules.get(part.__name__) is part
        and not cloudpickle.list_registry_pickle_by_value()
    )


class Pickler:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._frozen: _Frozen | None = None

    def parcel(self, value: object, inline_bytes: int = values.INLINE_BYTES) -> Parcel:
        backend = self._backend
        outer = dict(vars(gathering))
        gathering.origin, gathering.met = backend, []
        try:
            stored = values.dump(
                value, backend.incoming, new_name, from_client=True, inline_bytes=inline_bytes
            )
            parcel = Parcel(stored, backend.incoming, durable=backend.durable)
            if gathering.met:
                parcel.shared = list(dict.fromkeys(gathering.met))
            return parcel
        finally:
            vars(gathering).clear()
            vars(gathering).update(outer)

    def function(self, function: Callable[..., Any]) -> tuple[Value, bool, Parcel | None]:
        """The pickle, whether a worker may reuse what it loads from it, and its file's keeper."""
        frozen = self._frozen
        if frozen and frozen.function() is function and frozen.holds(function):
            return frozen.value, True, None
        parcel = self.parcel(function, _SHARED_BYTES)
        if type(function) is FunctionType and isinstance(parcel.value, bytes):
            frozen = _Frozen(function, parcel.value)
            if frozen.is_plain(function) and frozen.is_possible():
                self._frozen = frozen
                return parcel.value, True, None
        return parcel.value, False, parcel

    def arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Value, Parcel | None]:
        if not (args or kwargs):
            return _NO_ARGUMENTS, None
        if values.are_plain((*args, *kwargs, *kwargs.values()) if kwargs else args):
            return pickle.dumps((args, kwargs)), None
        parcel = self.parcel((args, kwargs))
        return parcel.value, parcel
