"""Says whether two pickles plainly hold different data, and runs none of the code that they name.

Equal values may pickle differently: sets change their order, and classes and large values go by
names of one run. So each pickle is read into an outline, in which plain data is itself and anything
else is a record of how it would be made. What is not understood counts as the same.
"""

import io
import marshal
import pickle
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, ClassVar

from sexton.model.jobs import File, Value
from sexton.store.client_store import ClientStore

_MAX_BYTES = 256 << 20
_ALIGNMENT = 64  # of the segments in a large value's file; see `wire.values`
# These are made for real: that is harmless, and their own `==` knows best.
_VALUE_TYPES = {
    "builtins": ("bytearray", "complex", "frozenset", "range", "set", "slice"),
    "collections": ("OrderedDict",),
    "datetime": ("date", "datetime", "time", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "fractions": ("Fraction",),
    "pathlib": ("PosixPath", "PurePosixPath"),
}
_ATOMS = (type(None), bool, int, float, complex, str, bytes, bytearray, range)
# All that these are given belongs to the value.
_TRANSPARENT = {("functools", "partial"), ("builtins", "getattr")}
# A value that holds objects of the script is pickled apart, and given to this.
_WRAPPER = ("sexton.script.rebuild", "parts")
_ARRAY_MAKERS = ("_frombuffer", "_reconstruct", "scalar")


class _Made:
    """Its class stands for a global. An instance stands for what calling that global gives."""

    origin: ClassVar[tuple[str, str] | None] = None  # module and name
    arguments: tuple[Any, ...]
    state: Any = None
    is_called = False  # or else it is a plain instance, which gets its state afterwards

    def __new__(cls, *arguments: Any, **_: Any) -> "_Made":
        made = super().__new__(cls if isinstance(cls, type) else _Made)
        made.arguments = arguments
        return made

    def __init__(self, *_: Any) -> None:
        self.is_called = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *_: Any) -> "_Made":
        return _Made()

    def __setitem__(self, key: object, value: object) -> None:
        """For subclasses of dict."""

    def extend(self, items: object) -> None:
        """For subclasses of list."""


@cache
def _global(module: str, name: str) -> Any:
    if name in _VALUE_TYPES.get(package := module.partition(".")[0], ()):
        return getattr(import_module(package), name)
    return type("Global", (_Made,), {"origin": (module, name)})


class _Lookups:
    def find_class(self, module: str, name: str) -> Any:
        return _global(module, name)

    def persistent_load(self, _: object) -> _Made:
        return _Made()


class _Outliner(_Lookups, pickle.Unpickler):
    pass


class _LenientOutliner(_Lookups, pickle._Unpickler):
    """It is slower, but lets an instance stand for a class that was pickled by value."""


def arguments_differ(one: Value, other: Value, store: ClientStore) -> bool:
    """Each holds a call's `(args, kwargs)`."""
    if one == other:
        return False
    match _read(one, store), _read(other, store):
        case (tuple(args), dict(kwargs)), (tuple(other_args), dict(other_kwargs)):
            moved = len(args) - len(other_args)
            if moved and moved == len(other_kwargs) - len(kwargs):  # to or from a keyword, perhaps
                shared = min(len(args), len(other_args))
                return _differ(args[:shared], other_args[:shared])
            return _differ((args, kwargs), (other_args, other_kwargs))
    return False


def functions_differ(one: Value, other: Value, store: ClientStore) -> bool:
    """Names count, and what a partial or a callable object holds. Code does not."""
    if one == other:
        return False
    outlines = _read(one, store), _read(other, store)
    return all(map(_is_opaque, outlines)) and _differ(*outlines)


def _read(value: Value, store: ClientStore) -> Any:
    for reader in (_Outliner, _LenientOutliner):
        with suppress(Exception):  # any pickle may ask for more than a stand-in can do
            body, *buffers = [value] if isinstance(value, bytes) else _segments(value, store)
            outline = reader(io.BytesIO(body), buffers=buffers).load()
            if isinstance(outline, _Made) and outline.origin == _WRAPPER:
                parts, index, *_ = outline.arguments
                # A later part may refer to objects of earlier ones, so it cannot be read alone.
                return _Made() if index else _read(parts[0], store)
            return outline
    return _Made()


def _segments(file: File, store: ClientStore) -> list[bytes]:
    if file[1] > _MAX_BYTES:
        raise ValueError("too large to compare")
    with store.open(file) as source:
        segments = []
        for size in marshal.loads(source.read(int.from_bytes(source.read(8)))):
            source.seek(-source.tell() % _ALIGNMENT, io.SEEK_CUR)
            segments.append(source.read(size))
        return segments


def _differ(one: Any, other: Any) -> bool:
    try:
        return _Comparison().differ(one, other)
    except (RecursionError, TypeError, ArithmeticError):
        return False


def _is_named(outline: Any) -> bool:
    return isinstance(outline, type) and issubclass(outline, _Made) and bool(outline.origin)


def _is_opaque(outline: Any) -> bool:
    return isinstance(outline, _Made) or callable(outline)


def _is_plain(key: Any) -> bool:
    if isinstance(key, tuple | frozenset):
        return all(map(_is_plain, key))
    return not _is_opaque(key) and key == key  # NaN is not


class _Comparison:
    def __init__(self) -> None:
        self._seen: set[tuple[int, int]] = set()

    def differ(self, one: Any, other: Any) -> bool:
        if isinstance(one, _ATOMS) and isinstance(other, _ATOMS):
            return bool(one != other and (one == one or other == other))
        if _is_named(one) and _is_named(other):  # a module may be moved, or be the script
            return bool(one.origin[1] != other.origin[1])
        if isinstance(one, _Made) and isinstance(other, _Made):
            return self._is_new(one, other) and self._objects(one, other)
        if _is_opaque(one) or _is_opaque(other):
            return False
        if isinstance(one, list | tuple) and isinstance(other, list | tuple):
            return self._is_new(one, other) and self._items(one, other)
        if isinstance(one, dict) and isinstance(other, dict):
            return self._is_new(one, other) and (self._keys(one, other) or self._values(one, other))
        if isinstance(one, set | frozenset) and isinstance(other, set | frozenset):
            return self._keys(one, other)
        if isinstance(one, slice) and isinstance(other, slice):
            return self._items(*((each.start, each.stop, each.step) for each in (one, other)))
        return bool(one != other and (one == one or other == other))

    def _is_new(self, one: object, other: object) -> bool:
        """So that a cycle ends. The outlines stay alive, and with them their ids."""
        count = len(self._seen)
        self._seen.add((id(one), id(other)))
        return len(self._seen) > count

    def _items(self, one: Any, other: Any) -> bool:
        return len(one) != len(other) or any(map(self.differ, one, other))

    def _keys(self, one: Any, other: Any) -> bool:
        if len(one) != len(other):
            return True
        return all(map(_is_plain, (*one, *other))) and set(one) != set(other)

    def _values(self, one: dict[Any, Any], other: dict[Any, Any]) -> bool:
        return any(self.differ(value, other[key]) for key, value in one.items() if key in other)

    def _objects(self, one: _Made, other: _Made) -> bool:
        if not (one.is_called or other.is_called):
            # Private attributes may be caches, and those that one lacks may be new in its class.
            ours, theirs = _public(one.state), _public(other.state)
            is_same_class = one.origin == other.origin or not (one.origin and other.origin)
            return is_same_class and (
                self._values(ours, theirs) or any(map(self.differ, one.arguments, other.arguments))
            )
        if one.origin is None or one.origin != other.origin:
            return False
        if one.origin in _TRANSPARENT:
            return any(map(self.differ, (one.arguments, one.state), (other.arguments, other.state)))
        if one.origin[0].startswith("numpy.") and one.origin[1] in _ARRAY_MAKERS:
            ours, theirs = _array(one), _array(other)
            return ours["layout"] == theirs["layout"] and self._values(ours, theirs)
        return False


def _public(state: Any) -> dict[Any, Any]:
    """A class with `__slots__` has a pair of dicts."""
    parts = state if isinstance(state, tuple) else (state,)
    items = (item for part in parts if isinstance(part, dict) for item in part.items())
    return {name: value for name, value in items if isinstance(name, str) and name[:1] != "_"}


def _array(made: _Made) -> dict[str, Any]:
    """Its bytes count only where equal values have equal bytes, so not where there is padding."""
    assert made.origin
    match made.origin[1], made.arguments, made.state:
        case "_frombuffer", (data, _Made() as dtype, shape, order), _:
            pass
        case "_reconstruct", _, (_, shape, _Made() as dtype, order, data):
            pass
        case "scalar", (_Made() as dtype, data), _:
            shape = order = None
        case _:
            return {"layout": None}
    code = str(dtype.arguments[:1]).strip("(',)")
    if code[:1] == "V" or code in ("f12", "f16", "c24", "c32"):
        data = None
    data = bytes(data) if isinstance(data, memoryview) else data
    return {"layout": (code, order, str(dtype.state)[:8]), "shape": shape, "data": data}
