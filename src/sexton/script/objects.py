"""Chooses how an object travels that is neither a function nor a class.

A plain copy is wrong for what a module owns, for what holds the state of a generator or an
iterator, and for an array in shared memory.
"""

import mmap
import os
import pickle
import sys
from collections.abc import Collection
from enum import Enum
from itertools import count
from types import FunctionType
from typing import Any

from sexton.script import modules, rebuild, reducers
from sexton.script.modules import owners
from sexton.script.reducers import BasePickler, Reduced, Reduction, TooLarge, digest
from sexton.script.variables import is_empty_container
from sexton.wire import values

_MAX_ARGUMENTS = 1000


class _Tokens:
    """It holds the objects, as not all of them take a weak reference, and so it is bounded."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held: dict[int, tuple[str, object]] = {}
        self._numbers = count()
        self._prefix = os.urandom(6).hex()

    def of(self, value: object) -> str:
        found = self._held.pop(id(value), None)
        if found is None and len(self._held) >= self._limit:
            self._held.pop(next(iter(self._held)), None)
        found = found or (f"{self._prefix}-{os.getpid()}-{next(self._numbers)}", value)
        self._held[id(value)] = found
        return found[0]


class Objects:
    def __init__(self) -> None:
        self._kept = _Tokens(rebuild.MAX_KEPT)
        self._copied = _Tokens(_MAX_ARGUMENTS)
        self.assigned: Collection[int] = ()  # ids of modules' data that workers keep up to date

    def in_argument(self, pickler: BasePickler, obj: Any) -> Reduction | None:
        """Reached through no variable of the script. As in other pools, the call gets a copy."""
        cls = type(obj)
        if reducers.is_array(cls):
            return _shared_array(pickler, obj, "an array in shared memory")
        if cls is object:
            return self._sentinel(obj)
        if not reducers.is_random(cls):
            return None
        owners.refresh()
        if (owner := owners.find(obj)) and not modules.own_file(owner[0]):
            return rebuild.module_global, owner
        label = f"one {cls.__name__} in their arguments"
        return rebuild.generator_copy, (self._copied.of(obj), label, pickler.copy_of(obj))

    def in_variable(
        self, pickler: BasePickler, obj: Any, label: str, home: str, *, reseeds: bool
    ) -> Reduction | None:
        """`home` is the module whose globals are being copied, and which is not to be imported.

        If the code `reseeds` a generator, its copies do not draw alike.
        """
        cls = type(obj)
        if isinstance(obj, Enum):
            return None
        if found := self.of_module(obj, home, pickler):
            return found
        if reducers.is_array(cls):
            return _mapped_array(obj) or _shared_array(pickler, obj, label) or _view(obj)
        if _is_named_object(obj):
            return rebuild.named_object, (self._kept.of(obj), pickler.copy_of(obj))
        is_random = reducers.is_random(cls)
        is_stream = obj is sys.stdout or obj is sys.stderr
        if is_stream or not (is_random or cls is object or hasattr(cls, "__next__")):
            return None
        described = f"the {cls.__name__} in {label}" if is_random and not reseeds else None
        version = reducers.digest_or_id(obj)
        # To load a RandomState would set the state of the bit generator that the worker has kept.
        is_sealed = cls.__name__ == "RandomState"
        copy = Reduced(pickle.loads, (pickle.dumps(obj),)) if is_sealed else pickler.copy_of(obj)
        return (rebuild.kept, (self._kept.of(obj), version, described, copy)) if copy else None

    def memoizer(self, pickler: BasePickler, obj: Any) -> Reduction:
        what = self._kept.of(obj), reducers.digest_or_id(obj), pickler.copy_of(obj)
        return rebuild.kept_memoizer, what

    def _sentinel(self, obj: object) -> Reduction:
        owners.refresh()
        if owner := owners.find(obj):
            return rebuild.module_global, owner
        return rebuild.kept, (self._kept.of(obj), 0, None, Reduced(object, ()))

    def of_module(
        self, obj: Any, home: str, pickler: BasePickler | None = None
    ) -> Reduction | None:
        """With no pickler, the reduction holds the object itself, so must be put in its place."""
        owner = owners.find(obj)
        if owner is None or owner[0] == home:
            return None
        cls = type(obj)
        has_no_copy = cls is object or reducers.is_random(cls) or hasattr(cls, "__next__")
        if has_no_copy or modules.is_standard(owner[0]) or id(obj) in self.assigned:
            return rebuild.module_global, owner
        try:
            version = digest(obj, values.INLINE_BYTES)
        except TooLarge:
            return None
        except reducers.NotSendable:
            raise
        except Exception:
            return rebuild.module_global, owner
        copy = pickler.copy_of(obj) if pickler else obj
        return None if copy is None else (rebuild.module_global_or_copy, (*owner, version, copy))


def is_memoizer(obj: object) -> bool:
    """A decorator that is a class: it stands for a function, and has room for a cache."""
    held = list(getattr(obj, "__dict__", {}).values()) if callable(obj) else []
    has_parts = FunctionType in map(type, held) and any(map(is_empty_container, held))
    return has_parts and type(obj).__reduce__ is object.__reduce__ and not owners.find(obj)


def _is_named_object(obj: Any) -> bool:
    """A global such as `FOX = Species("fox")`, which other data may use as a key."""
    cls: Any = type(obj)
    return (
        cls.__module__ in modules.SCRIPT_NAMES
        and cls.__eq__ is object.__eq__
        and cls.__reduce__ is object.__reduce__
        and not hasattr(cls, "__next__")
        and not hasattr(cls, "__slots__")
        and values.ATOMS.issuperset(map(type, getattr(obj, "__dict__", {0: obj}).values()))
        and id(obj) in map(id, list(modules.script_globals().values()))
    )


def _view(array: Any) -> Reduction | None:
    """Globals that share their memory here share it there, unless that costs far more to send."""
    base = _first_array(array)
    is_plain = type(array) is type(base) and type(base).__name__ == "ndarray" and base.flags.forc
    if base is array or not (is_plain and array.size and array.flags.writeable):
        return None
    if array.dtype.hasobject or base.nbytes > max(8 * array.nbytes, values.INLINE_BYTES):
        return None
    held = (each for each in list(modules.script_globals().values()) if type(each) is type(base))
    if not any(each is not array and _first_array(each) is base for each in held):
        return None
    layout = array.shape, array.dtype, array.strides
    return rebuild.array_view, (base, array.ctypes.data - base.ctypes.data, layout)


def _first_array(array: Any) -> Any:
    while reducers.is_array(type(array.base)):
        array = array.base
    return array


def _mapped_array(array: Any) -> Reduction | None:
    """A writable view of a file maps the same bytes in the worker, as after a fork."""
    first = _first_array(array)
    path = getattr(first, "filename", None)
    is_mapped = isinstance(first.base, mmap.mmap) and getattr(first, "mode", "") in ("r+", "w+")
    is_plain = type(array).__name__ in ("ndarray", "memmap") and array.flags.writeable
    if not (is_mapped and is_plain and array.size and path and os.path.exists(path)):
        return None
    offset = array.ctypes.data - first.ctypes.data
    layout = type(array), array.shape, array.dtype, array.strides
    return rebuild.mapped_array, (os.fspath(path), first.offset, first.nbytes, offset, layout)


def _shared_array(pickler: BasePickler, array: Any, label: str) -> Reduction | None:
    """What a call writes into its copy is lost, so that brings a warning."""
    if array.base is None or not array.flags.writeable:
        return None
    first = _first_array(array)
    memory = first.base.obj if isinstance(first.base, memoryview) else first.base
    if type(memory) is not mmap.mmap or getattr(first, "mode", "") == "c":
        return None
    return rebuild.array_copy, (label, pickler.copy_of(array))
