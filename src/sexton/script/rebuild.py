"""The functions that the pickles of calls and results name. They run as those are loaded.

A **token** names one function, class or iterator of the client in every process. A worker makes
such an object once, and finds it again by its token for each later call.
"""

import builtins
import importlib
import linecache
import os
import pickle
import sys
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from cloudpickle import cloudpickle

from sexton.script import caches, classes, modules, reducers
from sexton.script import variables as v
from sexton.script.copies import watch
from sexton.script.variables import variables
from sexton.wire import values

# Each is a name and its value, which may have a mark on each side that means nothing here.
Items = list[tuple[Any, ...]]

MAX_KEPT = 100_000
# cloudpickle's table of the classes that travel by value serves for functions too.
_by_token = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
_known_names = weakref.WeakKeyDictionary[Any, set[str]]()
_sent_names = weakref.WeakKeyDictionary[Any, set[str]]()
_kept: dict[str, tuple[int, Any]] = {}
_accepted: dict[tuple[str, str], int] = {}
received = weakref.WeakSet[Any]()  # the functions and classes that came from a client
directory = ""  # of a worker's large values


def token_of(definition: object) -> str:
    return str(cloudpickle._get_or_create_tracker_id(definition))


def _track(token: str, definition: Any) -> Any:
    received.add(definition)
    return cloudpickle._lookup_class_or_track(token, definition)


def has_imported_script() -> bool:
    return modules.script_globals().get("__name__") == "__mp_main__"


def _pairs(items: Items) -> Iterator[tuple[Any, Any]]:
    return ((each[0], each[len(each) // 2]) for each in items)


def _publish(name: str | None, definition: object) -> None:
    """Puts it into `__main__`, where pickle looks for it."""
    if name and "." not in name:
        variables.receive(v.item(name, modules.script_globals(), name), definition)


def _receive_attributes(token: str, owner: object, items: Items) -> None:
    known = _known_names.setdefault(owner, set(vars(owner)))
    brought = dict(_pairs(items))
    for name in _sent_names.get(owner, set()) - brought.keys():  # the client has deleted it
        if name in vars(owner) and not name.startswith("__"):
            delattr(owner, name)
    _sent_names[owner] = set(brought)
    for name, value in brought.items():
        known.add(name)
        variables.receive(v.attribute(f"{token}.{name}", owner, name), value)
    variables.receive_owner(token, owner, known)


def parts(
    stored: list[values.Stored], index: int, versions: dict[str, int], imported: list[str]
) -> Any:
    """The value is the part at `index`. Each one before it is a large variable."""
    for name in imported:
        script_global(name)
    value = values.load_together(stored, directory)[index]
    variables.receive_versions(versions)
    return value


def function(
    token: str | None, code: CodeType, namespace: dict[str, Any], cells: tuple[CellType, ...] | None
) -> FunctionType:
    """With no token, it is made anew for each call."""
    namespace["__builtins__"] = vars(builtins)
    if token and (found := _by_token.get(token)):
        found.__code__ = code
        made: FunctionType = found
    else:
        made = FunctionType(code, namespace, None, None, cells)
    return _track(token, made) if token else made


def set_function(made: FunctionType, state: tuple[Any, ...]) -> None:
    _, token, name, globals_, closure, defaults, keywords, attributes, slots, _, source, _ = state
    set_globals(made.__globals__, globals_)
    for slot, value in slots.items():
        setattr(made, slot, value)
    if source:
        path = made.__code__.co_filename
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    made.__defaults__ = (made.__defaults__ or ())[: len(defaults)] or None
    made.__kwdefaults__ = made.__kwdefaults__ or ({} if keywords else None)
    cells = dict(zip(made.__code__.co_freevars, made.__closure__ or (), strict=True))
    by_keyword: Any = made.__kwdefaults__
    found = [
        *((v.cell(f"{token}.variable {at}", cells[at]), value) for at, value in _pairs(closure)),
        *((v.default(f"{token}.default {at}", made, at), value) for at, value in _pairs(defaults)),
        *((v.item(f"{token}.keyword {at}", by_keyword, at), val) for at, val in _pairs(keywords)),
    ]
    for variable, value in found:
        variables.receive(variable, value) if token else variable.put(value)
    if token:
        _receive_attributes(token, made, attributes)
    else:
        vars(made).update(_pairs(attributes))
    _publish(name, made)


def set_globals(namespace: dict[str, Any], items: Items) -> None:
    if namespace is not modules.script_globals():
        namespace.update(_pairs(items))
        return
    for name, value in _pairs(items):
        variables.receive(v.item(name, namespace, name), value)


def cached_function(token: str, name: str | None, wrapped: Any, settings: dict[str, Any]) -> Any:
    made = _by_token.get(token) or _track(token, caches.make(wrapped, settings))
    variables.receive_cached_function(token, made)
    _publish(name, made)
    return made


def set_cached_function(made: Any, state: tuple[dict[str, Any], tuple[object, ...]]) -> None:
    attributes, result = state
    vars(made).update(attributes)
    vars(made).get("cache_result", [])[:] = result


def a_class(token: str, name: str | None, shell: classes.ClassShell) -> Any:
    found = _by_token.get(token)
    if found is None and name and has_imported_script():
        imported = modules.in_script(name)
        found = imported if isinstance(imported, type) and imported not in received else None
    return _track(token, classes.make(shell, received.__contains__) if found is None else found)


def set_class(made: Any, state: tuple[Any, ...]) -> None:
    token, name, attributes, members, registered = state
    _receive_attributes(token, made, attributes)
    for member, held in members.items():
        vars(made[member]).update(held)
    for subclass in registered:
        made.register(subclass)
    _publish(name, made)


def script_global(name: str) -> Any:
    """What the worker's own import of the script has made."""
    found = modules.in_script(name)
    if found is None:
        raise pickle.UnpicklingError(
            f"the global {name!r} cannot be pickled, and an import of the script does not make it; "
            "make it outside the main guard, or in the pool's initializer"
        )
    return found


def module_global(module: str, name: str) -> Any:
    found = getattr(importlib.import_module(module), name, None)
    if found is None:
        raise pickle.UnpicklingError(
            f"{module}.{name} travels by name, but an import of {module} does not make it; "
            "make it in the pool's initializer"
        )
    return found


def module_global_or_copy(module: str, name: str, version: int, copy: Any) -> Any:
    """The module's own object, unless the client's holds other data than that did at first."""
    try:
        own = module_global(module, name)
        if (module, name) not in _accepted:
            _accepted[module, name] = reducers.digest(own, values.INLINE_BYTES)
    except Exception:  # this node lacks the module, or makes something else under that name
        return copy
    return own if _accepted[module, name] == version else copy


def kept(token: str, version: int, generator_label: str | None, copy: Any) -> Any:
    """An iterator, a random generator or a sentinel goes on from where the last call left it."""
    if token in _kept and _kept[token][0] == version:
        return _kept[token][1]
    if len(_kept) >= MAX_KEPT:
        del _kept[next(iter(_kept))]
    _kept[token] = version, copy
    if generator_label:
        watch.add("drew", copy, generator_label, token, lasts=True)
    return copy


def named_object(token: str, copy: Any) -> Any:
    """It compares by identity, and a cache may hold it. So an equal copy is the same object."""
    earlier = kept(token, 0, None, copy)
    if vars(earlier) != vars(copy):
        _kept[token] = 0, copy
    return _kept[token][1]


def array_view(base: Any, offset: int, layout: tuple[Any, ...]) -> Any:
    shape, dtype, strides = layout
    return type(base)(shape, dtype, base, offset, strides)


def kept_memoizer(token: str, version: int, copy: Any) -> Any:
    made = kept(token, version, None, copy)
    variables.receive_cache(token, lambda: vars(made).update(vars(copy)))
    return made


def singleton(name: str, cls: type, attributes: dict[str, Any]) -> Any:
    found = modules.in_script(name)
    made = found if type(found) is cls else object.__new__(cls)
    vars(made).update(attributes)
    _publish(name, made)
    return made


def if_importable(pickled: bytes) -> Any:
    try:
        return pickle.loads(pickled)
    except Exception:
        return v.ABSENT


def generator_copy(token: str, label: str, copy: Any) -> Any:
    watch.add("drew", copy, label, token, lasts=False)
    return copy


def array_copy(label: str, copy: Any) -> Any:
    watch.add("wrote", copy, label, "", lasts=False)
    return copy


def mapped_array(path: str, start: int, size: int, offset: int, layout: tuple[Any, ...]) -> Any:
    """An array at `offset` in a mapping of `size` bytes of a file, from its byte `start`."""
    numpy = importlib.import_module("numpy")
    if not os.path.exists(path):
        raise FileNotFoundError(f"a global of the script maps {path}, which this node lacks")
    cls, shape, dtype, strides = layout
    mapping = numpy.memmap(path, "u1", "r+", start, size)
    array = numpy.ndarray.__new__(cls, shape, dtype, mapping, offset, strides)
    if isinstance(array, numpy.memmap):
        vars(array).update(vars(mapping))
    return array


def own_definition(token: str, name: str, pickled: bytes | None) -> Any:
    """A function or class of the script, in a result. A later run has its own of that name."""
    found = _by_token.get(token) or modules.in_script(name)
    if callable(found):
        return found
    if pickled is None:
        raise pickle.UnpicklingError(f"{sys.argv[0] or 'this program'} does not define {name!r}")
    return values.load(pickled, "", values.KEEP_OWN_CLASSES)
