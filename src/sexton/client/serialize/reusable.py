"""Finds the functions that refer to nothing changeable. Such a one is pickled and loaded once.

Pickling a script's function takes longer than all else that a submit does, and loading it longer
than all else that a worker does for a call.
"""

import sys
import weakref
from collections.abc import Callable
from itertools import repeat
from operator import is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from sexton.script.bytecode import names_of
from sexton.script.modules import SCRIPT_NAMES
from sexton.wire.values import ATOMS

_MAX_PARTS = 256
_ABSENT = object()


def _global_names(code: CodeType) -> list[str]:
    """Attribute names come along, which does no harm."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _global_names(each))]


def _is_sent_by_value(module: str) -> bool:
    packages = cloudpickle.list_registry_pickle_by_value()
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _is_imported(module: object) -> bool:
    return (
        isinstance(module, ModuleType)
        and module.__name__ not in SCRIPT_NAMES
        and sys.modules.get(module.__name__) is module
        and not _is_sent_by_value(module.__name__)
    )


def _home(definition: Any) -> dict[str, Any] | None:
    """The globals of the imported module that has this function or class under its own name."""
    if isinstance(definition, FunctionType | BuiltinFunctionType | type):
        module = sys.modules.get(definition.__module__ or "")
        if _is_imported(module) and vars(module).get(definition.__qualname__) is definition:
            return vars(module)
    return None


def _is_constant(value: object) -> bool:
    if type(value) is tuple or type(value) is frozenset:
        return ATOMS.issuperset(map(type, value))
    return type(value) in ATOMS or value is _ABSENT


def _is_plain(function: FunctionType) -> bool:
    return not (function.__closure__ or function.__kwdefaults__ or vars(function))


def _parts(function: FunctionType, names: list[str]) -> list[object]:
    """All that goes into a function's pickle and can be replaced."""
    found = map(function.__globals__.get, names, repeat(_ABSENT))
    return [function.__code__, function.__defaults__, *found]


class ReusablePickle:
    def __init__(self, function: Callable[..., Any], value: bytes) -> None:
        self.value = value
        self._function = weakref.ref(function)
        self._modules = len(sys.modules)  # submodules that are imported here are imported there
        self._packages_by_value = cloudpickle.list_registry_pickle_by_value()
        # Of the functions that travel by value, the first being its own: its names and its parts.
        self._by_value: list[tuple[weakref.ref[FunctionType], list[str], list[object]]] = []
        self._by_name: list[tuple[dict[str, Any], Any]] = []

    @classmethod
    def of(cls, function: Callable[..., Any], value: bytes) -> "ReusablePickle | None":
        if not isinstance(function, FunctionType | BuiltinFunctionType | type):
            return None
        made, seen = cls(function, value), {id(function)}
        waiting: list[Any] = [function]
        assigned, definitions = set[str](), set[str]()
        for each in waiting:
            if (home := _home(each)) is not None:
                made._by_name.append((home, each))
                continue
            if type(each) is not FunctionType or not _is_plain(each):
                return None
            used, names = names_of(each.__code__), _global_names(each.__code__)
            _, defaults, *referred = parts = _parts(each, names)
            if used.reads_any or used.in_text or not _is_constant(defaults):
                return None
            made._by_value.append((weakref.ref(each), names, parts))
            assigned.update(used.assigned)
            for name, part in zip(names, referred, strict=True):
                if not (type(part) in ATOMS or part is _ABSENT or _is_imported(part)):
                    definitions.add(name)
                    if not _is_constant(part) and id(part) not in seen:
                        seen.add(id(part))
                        waiting.append(part)
            if sum(len(names) for _, names, _ in made._by_value) > _MAX_PARTS:
                return None
        # Each call is to find these as the client has them, whatever the last one assigned.
        return made if assigned.isdisjoint(definitions) else None

    def is_for(self, function: Callable[..., Any]) -> bool:
        if self._function() is not function or len(sys.modules) != self._modules:
            return False
        if cloudpickle.list_registry_pickle_by_value() != self._packages_by_value:
            return False
        for reference, names, parts in self._by_value:
            each = reference()
            if not (each and all(map(is_, _parts(each, names), parts)) and _is_plain(each)):
                return False
        for home, definition in self._by_name:
            if home.get(definition.__qualname__) is not definition:
                return False
        return True
