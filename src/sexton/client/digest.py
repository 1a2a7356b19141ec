"""The keys of `cache=True`: digests of code and of values that are the same in every process.

A pickle would not do. It depends on the order of sets and on which objects are shared, it has the
file and the line of each function, and it holds only the name of a function in a module.
"""

import copyreg
import dis
import importlib.util
import marshal
import pickle
import sys
from _blake2 import blake2b
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from sexton.client.actor import Actor
from sexton.client.job import Job
from sexton.client.serialize.pickler import Shared
from sexton.script import modules
from sexton.wire.values import ATOMS

_OF_EVERY_CLASS = frozenset({
    "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__", "__slotnames__",
    "__annotations__", "__annotate_func__", "__annotations_cache__", "__doc__", "_abc_impl",
    "__dataclass_fields__", "__dataclass_params__",
})  # fmt: skip


def digest(*values: object) -> str:
    """Raises ValueError for a value that has none."""
    try:
        return _Hasher().of(values).hex()
    except RecursionError:
        raise ValueError("cache=True cannot take a value that is nested so deeply") from None


def _hash(*parts: Any) -> bytes:
    hasher = blake2b(digest_size=20)
    for part in parts:
        data = memoryview(part.encode(errors="surrogatepass") if isinstance(part, str) else part)
        hasher.update(data.nbytes.to_bytes(8))
        hasher.update(data)
    return hasher.digest()


def _is_own(module: object) -> bool:
    if not isinstance(module, str) or module.partition(".")[0] == "sexton":
        return False
    return module in ("__main__", "__mp_main__") or bool(modules.own_file(module))


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _all_code(each)


def _sources_of(package: str) -> list[bytes]:
    """Of one of the user's that a function imports as it runs. It need not be imported here."""
    with suppress(ImportError, ValueError, OSError):
        spec = None if package in sys.stdlib_module_names else importlib.util.find_spec(package)
        places = (
            list(map(Path, spec.submodule_search_locations or [spec.origin or ""])) if spec else []
        )
        if package != "sexton" and not any("-packages" in str(each) for each in places):
            files = (
                f for at in places for f in (sorted(at.rglob("*.py")) if at.is_dir() else [at])
            )
            return [each.read_bytes() for each in files]
    return []


class _Hasher:
    def __init__(self) -> None:
        self._done: dict[int, tuple[object, bytes]] = {}  # the object keeps its id from reuse
        self._in_code = 0  # below a function or a class, what cannot be pickled counts by its type

    def of(self, value: Any) -> bytes:
        kind = type(value)
        if kind is bytes:
            return _hash("bytes", value)
        if kind in ATOMS:
            return _hash(marshal.dumps(value, 2))
        if id(value) not in self._done:
            self._done[id(value)] = value, _hash("cycle", kind.__name__)
            self._done[id(value)] = value, _hash(kind.__name__, *self._parts(value, kind))
        return self._done[id(value)][1]

    def _parts(self, value: Any, kind: type) -> Iterable[Any]:
        if kind in (list, tuple):
            is_plain = ATOMS.issuperset(map(type, value))
            return [marshal.dumps(value, 2)] if is_plain else map(self.of, value)
        if kind is dict:
            return [self.of(list(value)), self.of(list(value.values()))]
        if isinstance(value, set | frozenset):
            return sorted(map(self.of, value))
        if kind is pickle.PickleBuffer:
            return [value.raw()]
        if isinstance(value, FunctionType | CodeType | type):
            self._in_code += 1
            try:
                return [self.of(self._definition(value))]
            finally:
                self._in_code -= 1
        if isinstance(value, ModuleType):
            return [value.__name__]
        if kind is Shared:
            return [value.digest]
        if isinstance(value, Job | Actor):
            return [self._of_handle(value)]
        return [self.of(self._reduced(value, kind))]

    def _of_handle(self, handle: "Job[Any] | Actor") -> str:
        if self._in_code:
            return ""
        if isinstance(handle, Actor):
            raise ValueError(f"cache=True cannot take {handle!r}, as its state changes")
        if handle.key is None:
            raise ValueError(
                f"cache=True cannot take {handle._title()} as an argument, as nothing says what "
                "its result is; submit that job with cache=True or a key too"
            )
        return handle.key

    def _reduced(self, value: Any, kind: type) -> object:
        if isinstance(value, staticmethod | classmethod):
            return value.__func__
        if isinstance(value, property):
            return value.fget, value.fset, value.fdel
        if kind.__name__ == "method":
            return value.__func__, value.__self__
        if kind.__name__ == "cached_property":
            return value.func
        if kind.__name__ == "mappingproxy":
            return dict(value)
        try:
            if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
                return kind, value.__wrapped__
            reducer = copyreg.dispatch_table.get(kind)
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(5)
        except Exception as error:
            if self._in_code:
                return kind.__qualname__
            raise ValueError(f"cache=True cannot take a {kind.__name__}: {error}") from None
        if isinstance(reduced, str):
            return getattr(value, "__module__", None), reduced
        return [list(each) if isinstance(each, Iterator) else each for each in reduced]

    def _definition(self, value: Any) -> object:
        if isinstance(value, CodeType):
            counts = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            names = value.co_names, value.co_varnames, value.co_freevars
            return value.co_code, value.co_exceptiontable, value.co_consts, counts, names
        name, is_own = (value.__module__, value.__qualname__), _is_own(value.__module__)
        if not (is_own or "<" in name[1]):
            package = sys.modules.get(str(name[0]).partition(".")[0])
            version = vars(package).get("__version__") if package else None
            return (
                name,
                version if name[0][:7] != "sexton." else None,
                vars(value).get("__wrapped__"),
            )
        if isinstance(value, type):
            members = sorted(vars(value).keys() - _OF_EVERY_CLASS)
            return name, value.__bases__, {each: vars(value)[each] for each in members}
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                cells.append(cell.cell_contents)
        given = value.__defaults__, value.__kwdefaults__, cells, vars(value)
        has_own_globals = _is_own(value.__globals__.get("__name__"))
        return name, value.__code__, given, self._globals(value) if has_own_globals else None

    def _globals(self, function: FunctionType) -> list[object]:
        """Those that its code names, also where they are in another of the user's modules."""
        steps = [i for code in _all_code(function.__code__) for i in dis.get_instructions(code)]
        loaded = {each.argval for each in steps if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        attributes = {name for code in _all_code(function.__code__) for name in code.co_names}
        namespaces, found = [(function.__globals__, loaded)], list[object]()
        for namespace, names in namespaces:
            for name in sorted(names & namespace.keys()):
                found.append((name, value := namespace[name]))
                is_own = isinstance(value, ModuleType) and _is_own(value.__name__)
                if is_own and all(vars(value) is not each for each, _ in namespaces):
                    namespaces.append((vars(value), attributes))
        imported = (each.argval for each in steps if each.opname == "IMPORT_NAME")
        own_package = function.__globals__.get("__package__") or ""
        packages = {(name or own_package).partition(".")[0] for name in imported}
        return [*found, *map(_sources_of, sorted(packages))]
