"""Pickles objects as cloudpickle does, but for those that it would get wrong or needlessly refuse.

An object whose copy would look like it, and do something else, is refused.
"""

import ast
import functools
import io
import itertools
import operator
import pickle
import sys
import typing
import weakref
from _blake2 import blake2b
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from sexton.script import modules

Reduction = tuple[Any, ...]
CachedFunction = type(functools.lru_cache(int))

_USE_A_MANAGER = (
    "is shared only with the children of multiprocessing; use the one of a "
    "multiprocessing.Manager(), or sexton.report() for progress"
)
# By the module and the name of a class, or of one of its bases.
_REFUSED = {
    "multiprocessing.connection._ConnectionBase": _USE_A_MANAGER,
    "multiprocessing.synchronize.SemLock": _USE_A_MANAGER,
    "multiprocessing.synchronize.Condition": _USE_A_MANAGER,
    "multiprocessing.synchronize.Event": _USE_A_MANAGER,
    "multiprocessing.synchronize.Barrier": _USE_A_MANAGER,
    "multiprocessing.queues.Queue": _USE_A_MANAGER,
    "multiprocessing.queues.SimpleQueue": _USE_A_MANAGER,
    "multiprocessing.sharedctypes.SynchronizedBase": _USE_A_MANAGER,
    "multiprocessing.heap.BufferWrapper": _USE_A_MANAGER,
    "multiprocessing.managers.BaseManager": "stays in its process; pass the proxies that it makes",
    "multiprocessing.pool.Pool": "stays in its process; make one inside the function",
    "mmap.mmap": "stays in its process; pass the name of a file or of a SharedMemory",
    "sexton.Pool": "stays in its process; inside a job, use sexton.current_pool()",
    "sexton.Job": "stays in its process; pass it as an argument, and the call gets its result",
}
_GENERATORS = {
    "random.Random",
    "numpy.random.mtrand.RandomState",
    "numpy.random._generator.Generator",
    "numpy.random.bit_generator.BitGenerator",
    "numpy.random.bit_generator.SeedSequence",
    "torch._C.Generator",
}


class NotSendable(pickle.PicklingError):
    """Neither a copy of the object would do, nor one that an import of the script makes."""


class Reduced:
    """Pickles as the reduction that it is given."""

    def __init__(self, *reduction: Any) -> None:
        self.reduction = reduction

    def __reduce__(self) -> Reduction:
        return self.reduction


@functools.lru_cache(maxsize=4096)
def _lineage(cls: type) -> frozenset[str]:
    return frozenset(f"{each.__module__}.{each.__qualname__}" for each in cls.__mro__)


def is_random(cls: type) -> bool:
    names = _lineage(cls)
    return not _GENERATORS.isdisjoint(names) and "random.SystemRandom" not in names


def is_array(cls: type) -> bool:
    return "numpy.ndarray" in _lineage(cls)


def _code(code: CodeType) -> Reduction:
    """Newer versions of cloudpickle drop the name of the file, which tracebacks need."""
    make, fields = cloudpickle.Pickler.dispatch_table[CodeType](code)
    at = next(at for at, each in enumerate(fields) if type(each) is str)
    return make, (*fields[:at], code.co_filename, *fields[at + 1 :])


def _file(file: Any) -> Any:
    if file in (sys.stdout, sys.stderr) or file.closed or not file.writable():
        return NotImplemented
    if "a" in getattr(file, "mode", ""):
        raise pickle.PicklingError(f"cannot pickle {file.name!r}, which is open for appending")
    raise NotSendable(
        f"{getattr(file, 'name', 'a file')!r} is open for writing, and a worker cannot share "
        "that; pass its path, or return what is to be written"
    )


def _view(view: memoryview) -> Any:
    if (view.format, view.ndim) != ("B", 1):
        raise NotSendable("this memoryview would arrive as plain bytes; pass what it is a view of")
    return NotImplemented


def _count(counter: object) -> Any:
    try:
        numbers = ast.literal_eval(repr(counter).removeprefix("count")[:-1] + ",)")
    except (ValueError, SyntaxError):  # it counts in another type
        return NotImplemented
    return itertools.count, numbers


def _cached_property(held: "functools.cached_property[Any]") -> Reduction:
    return type(held), (held.func,), {"attrname": held.attrname}


def _weak_mapping(mapping: Any) -> Reduction:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def _new_type(made: Any) -> Any:
    is_in_script = made.__module__ in modules.SCRIPT_NAMES
    return (typing.NewType, (made.__name__, made.__supertype__)) if is_in_script else NotImplemented


_REDUCERS: dict[type, Callable[[Any], Any]] = {
    CodeType: _code,
    io.TextIOWrapper: _file,
    io.BufferedWriter: _file,
    io.BufferedRandom: _file,
    io.FileIO: _file,
    memoryview: _view,
    typing.NewType: _new_type,
    itertools.count: _count,  # which Python 3.14 no longer pickles
    functools.cached_property: _cached_property,  # which holds a lock in Python 3.11
    weakref.WeakKeyDictionary: _weak_mapping,
    weakref.WeakValueDictionary: _weak_mapping,
}


@functools.lru_cache(maxsize=4096)
def _reducer_of(cls: type) -> Callable[[Any], Any] | None:
    def refuse(_: object) -> None:
        raise NotSendable(f"a {cls.__module__}.{cls.__qualname__} {_REFUSED[min(found)]}")

    found = _REFUSED.keys() & _lineage(cls)
    return refuse if found else _REDUCERS.get(cls)


def travels_by_name(definition: Any) -> bool:
    """For a function, a class or a cached function: whether another process can import it."""
    module = getattr(definition, "__module__", None)
    if module in modules.SCRIPT_NAMES or (module and modules.was_made_in_memory(module)):
        return False
    if type(definition) is CachedFunction:
        return bool(cloudpickle.cloudpickle._lookup_module_and_qualname(definition))
    return bool(cloudpickle.cloudpickle._should_pickle_by_reference(definition))


class BasePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is FunctionType or cls is CachedFunction:
            return NotImplemented if travels_by_name(obj) else self.reduce_function(obj)
        if issubclass(cls, type):
            # cloudpickle has names of its own for such types as that of functions.
            if obj.__module__ == "builtins" or travels_by_name(obj):
                return super().reducer_override(obj)
            return self.reduce_class(obj)
        if cls is ModuleType and modules.was_made_in_memory(obj.__name__):
            held = {name: value for name, value in vars(obj).items() if name != "__builtins__"}
            return cloudpickle.cloudpickle.dynamic_subimport, (obj.__name__, held)
        return self.reduce_object(obj)

    def reduce_function(self, function: Any) -> Any:
        if type(function) is CachedFunction:
            decorator = functools.partial(functools.lru_cache, **function.cache_parameters())
            return operator.call, (Reduced(decorator, ()), function.__wrapped__)
        return self._dynamic_function_reduce(function)

    def reduce_class(self, cls: type) -> Any:
        return cloudpickle.cloudpickle._dynamic_class_reduce(cls)

    def reduce_object(self, obj: Any) -> Any:
        cls: type = type(obj)
        reducer = _reducer_of(cls)
        return reducer(obj) if reducer else NotImplemented

    def copy_of(self, obj: Any) -> Reduced | None:
        """Pickles as a plain copy of the object. None for one that pickles as a name."""
        reduction = BasePickler.reduce_object(self, obj)
        if reduction is NotImplemented:
            reducer = self.dispatch_table.get(type(obj))
            reduction = reducer(obj) if reducer else obj.__reduce_ex__(5)
        if isinstance(reduction, str):
            return None
        make, arguments, *rest = reduction
        if getattr(make, "__name__", "").startswith("__newobj"):  # pickle checks their class
            make = functools.partial(make)
        return Reduced(make, arguments, *rest)


class TooLarge(Exception):
    pass


class _Digest:
    def __init__(self, limit: float) -> None:
        self.hash = blake2b(digest_size=8)
        self._room = limit

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self._room -= len(view)
        if self._room < 0:
            raise TooLarge
        self.hash.update(view)


class _DataPickler(BasePickler):
    def reduce_function(self, function: Any) -> Any:
        return int, (id(function),)

    def reduce_class(self, cls: type) -> Any:
        return int, (id(cls),)


def digest(value: object, limit: float = float("inf")) -> int:
    """Of the data in a value. A function or class in it counts only by its identity.

    Raises TooLarge past `limit` bytes, and whatever pickling it raises.
    """
    sink = _Digest(limit)
    _DataPickler(sink, 5, sink.write).dump(value)
    return int.from_bytes(sink.hash.digest())


def digest_or_id(value: object) -> int:
    try:
        return digest(value)
    except Exception:
        return id(value)
