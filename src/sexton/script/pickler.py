"""Pickles a client's function or arguments, with the variables of the script that they can reach.

Each variable's value stands between two marks. pickle hands those to `reducer_override` like any
other object, so the pickler always knows which variables it is inside of.
"""

import builtins
import linecache
import pickle
import re
import typing
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import chain
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple, Protocol

import cloudpickle

from sexton.script import bytecode, caches, classes, modules, rebuild
from sexton.script.objects import Objects, is_memoizer
from sexton.script.reducers import BasePickler, CachedFunction, Reduced, travels_by_name
from sexton.script.variables import ABSENT, contents_of, is_empty_container, simple
from sexton.wire import values

_MAX_CELL_CHARACTERS = 16 << 10
_NOTHING = bool, ()
_PLAIN_SLOTS = ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__")
_PYTHONS_OWN = re.compile(r"__.*|_i*\d*|_oh|Out")  # and IPython's history


class Held(NamedTuple):
    """A variable, as the client has it."""

    key: str
    label: str  # for messages
    value: Any
    name: str | None = None  # under which an import of the script would make it
    home: str = ""  # the module whose global it is, if that is not the script
    is_optional: bool = False  # only a guess that the call needs it


def _global(name: str, value: Any, is_optional: bool = False) -> Held:
    return Held(name, f"the global {name!r}", value, name, "", is_optional)


class _Mark:
    __slots__ = ("held",)

    def __init__(self, held: Held | None) -> None:
        self.held = held  # None is the mark after a value


class Choices(Protocol):
    """What a pool has learned of its client's variables."""

    objects: Objects
    large: dict[str, None]

    def leaves_out(self, held: Held) -> bool: ...

    def imports(self, held: Held) -> bool: ...


class ScriptPickler(BasePickler):
    def __init__(self, writer: values.Writer, choices: Choices, ahead: Collection[str]) -> None:
        """Of the large variables, only those that are pickled `ahead` get their values."""
        super().__init__(writer, 5, writer.in_band)
        self._script = modules.script_globals()
        self.globals_ref[id(self._script)] = Reduced(values.main_globals, ())
        self._choices = choices
        self._ahead = ahead
        self._reducers = values.reducers.get()
        self._cells: dict[int, tuple[CellType, Reduced]] = {}
        self._entered: dict[int, object] = {}
        self._classes: list[type] = []
        self._lists_subclasses = self._has_owners = self._assigns_any = self._has_cache = False
        self._reseeds = self.touches_process = False
        self.cache_versions: dict[str, int] = {}
        self._simple_names: set[str] = set()
        self.assigned: set[str] = set()  # by the code that was met
        self.inside: list[Held] = []
        self.met: dict[str, Held] = {}
        self.tokens: list[str] = []
        self.imported: dict[str, Held] = {}

    def may_have_cache(self) -> bool:
        is_assigned = not self._simple_names.isdisjoint(self.assigned)
        return self._has_cache or self._assigns_any or is_assigned

    def marked(self, held: Held) -> tuple[Any, ...]:
        value = held.value
        if not self._has_owners:
            self._has_owners = True
            modules.owners.refresh()
        # pickle does not ask `reducer_override` about these.
        is_container = type(value) in (dict, list, set, bytearray)
        if is_container and (found := self._choices.objects.of_module(value, held.home)):
            value = Reduced(*found)
        return _Mark(held), value, _Mark(None)

    def marked_copy(self, held: Held) -> tuple[Any, ...]:
        """For the data of a module, which must not travel as its own name."""
        modules.owners.refresh()
        self._entered[id(held.value)] = held.value
        return _Mark(held), held.value, _Mark(None)

    def _items(self, pairs: Iterable[tuple[Any, Held]]) -> rebuild.Items:
        items: rebuild.Items = []
        for name, held in pairs:
            value = held.value
            if self._choices.leaves_out(held):
                continue
            if self._choices.imports(held):
                self.imported[held.key] = held
                continue
            self.met[held.key] = held
            if not held.home and simple(value) is not None:
                self._simple_names.add(name)
                self._has_cache |= is_empty_container(value)
            if held.key in self._choices.large and held.key not in self._ahead:
                continue
            if held.is_optional and _is_imported(value):  # which a node may lack
                with suppress(Exception):
                    pickled = cloudpickle.dumps(value)
                    items.append((name, Reduced(rebuild.if_importable, (pickled,))))
                continue
            is_plain = type(value) in values.ATOMS or type(value) is ModuleType or value is ABSENT
            items.append((name, value) if is_plain else (name, *self.marked(held)))
        return items

    def reduce_object(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is _Mark:
            self.inside.append(obj.held) if obj.held else self.inside.pop()
            return _NOTHING
        if cls is Reduced:
            return obj.reduction
        if not self.inside and hasattr(cls, "_stands_for_result"):
            return NotImplemented
        if cls in self._reducers and (found := self._reducers[cls](obj)) is not NotImplemented:
            return found
        if name := _name_in_script(obj):
            return self._reduce_named(obj, name)
        if id(obj) not in self._entered:  # or else it is in a cycle, inside its own copy
            objects = self._choices.objects
            if self.inside and is_memoizer(obj):
                found = objects.memoizer(self, obj)
                self.tokens.append(found[1][0])
                self._has_cache = True
            elif self.inside:
                held = self.inside[-1]
                found = objects.in_variable(self, obj, held.label, held.home, reseeds=self._reseeds)
            else:
                found = objects.in_argument(self, obj)
            if found:
                self._entered[id(obj)] = obj
                return found
        return super().reduce_object(obj)

    def _reduce_named(self, obj: Any, name: str) -> Any:
        """For an object that pickles as its name in the script, which a worker's lacks."""
        held = self.met[name] = _global(name, obj)
        if self._choices.imports(held):
            return rebuild.script_global, (name,)
        if type(obj).__module__ in modules.SCRIPT_NAMES and hasattr(obj, "__dict__"):
            return rebuild.singleton, (name, type(obj), vars(obj))
        self.inside.append(held)
        raise pickle.PicklingError(f"a {type(obj).__name__} pickles only as its name")

    def _name_of(self, definition: Any) -> str | None:
        name = getattr(definition, "__qualname__", "")
        if modules.in_script(name) is not definition:
            return None
        self.met[name] = _global(name, definition)
        return name

    def _token(self, definition: object) -> str:
        self.tokens.append(token := rebuild.token_of(definition))
        return token

    def reduce_function(self, function: Any) -> Any:
        name = self._name_of(function)
        if name and self._choices.imports(self.met[name]):
            return rebuild.script_global, (name,)
        if type(function) is CachedFunction:
            self._has_cache = True
            cache = self._token(function)
            self.cache_versions[cache], result = caches.state_of(function)
            what: tuple[Any, ...] = (cache, name, function.__wrapped__, function.cache_parameters())
            own_attributes = {k: v for k, v in vars(function).items() if k not in caches.OWN_NAMES}
            state: tuple[Any, ...] = own_attributes, result
            return rebuild.cached_function, what, state, None, None, rebuild.set_cached_function
        # One that the script holds lives on in the worker. A lambda that is submitted does not.
        token = self._token(function) if name or self.inside else None
        _, (code, namespace, *_), (attributes, slots), *_ = super().reduce_function(function)
        title = name or function.__name__

        def own(kind: str, pairs: Iterable[tuple[Any, Any]]) -> rebuild.Items:
            if token is None:
                return list(pairs)
            infix = "" if kind == "attribute" else f"{kind} "
            return self._items(
                (at, Held(f"{token}.{infix}{at}", f"{title}'s {kind} {at!r}", value))
                for at, value in pairs
            )

        cells = function.__closure__ or ()
        state = (
            name and _Mark(self.met[name]),
            token,
            name,
            self._globals(function),
            own("variable", zip(code.co_freevars, map(contents_of, cells), strict=True)),
            own("default", enumerate(function.__defaults__ or ())),
            own("keyword", (function.__kwdefaults__ or {}).items()),
            own("attribute", attributes.items()),
            {slot: value for slot, value in slots.items() if slot in _PLAIN_SLOTS},
            slots["_cloudpickle_submodules"],
            _cell_text(code.co_filename),
            name and _Mark(None),
        )
        what = (token, code, namespace, tuple(map(self._empty_cell, cells)) or None)
        return rebuild.function, what, state, None, None, rebuild.set_function

    def _empty_cell(self, cell: CellType) -> Reduced:
        """Functions that share a cell here share one there."""
        return self._cells.setdefault(id(cell), (cell, Reduced(CellType, ())))[1]

    def _globals(self, function: FunctionType) -> rebuild.Items:
        names, found = bytecode.names_of(function.__code__), function.__globals__
        self.assigned |= names.assigned
        self._assigns_any |= names.assigns_any
        self._lists_subclasses |= names.lists_subclasses
        self._reseeds |= names.reseeds
        self.touches_process |= names.touches_process
        if found is not self._script:
            home = str(found.get("__name__") or "?")
            return self._items(
                (name, Held(f"{home}:{name}", f"{home}.{name}", found[name], None, home))
                for name in names.globals
                if name in found
            )
        needed = [name for name in names.globals if name in found or not hasattr(builtins, name)]
        guessed = [name for name in names.in_text if name in found]
        if names.reads_any:
            guessed += [name for name, value in list(found.items()) if _is_light(name, value)]
        if names.unpickles:
            guessed += [name for name, value in list(found.items()) if _is_own_class(value)]
        is_optional = dict.fromkeys(guessed, True) | dict.fromkeys(needed, False)
        is_optional.pop("__builtins__", None)
        return self._items(
            (at, _global(at, found.get(at, ABSENT), is_optional[at])) for at in is_optional
        )

    def reduce_class(self, cls: type) -> Any:
        name = self._name_of(cls)
        if name and self._choices.imports(self.met[name]):
            return rebuild.script_global, (name,)
        _, _, (attributes, _), *_ = super().reduce_class(cls)
        token, registered = self._token(cls), attributes.pop("_abc_impl", [])
        self._classes.append(cls)
        pairs = []
        # Setting `__module__` removes `__firstlineno__`.
        for at, value in sorted(attributes.items(), key=lambda pair: pair[0] != "__module__"):
            if getattr(value, "__objclass__", None) is not cls:  # the shell has its own slots
                label = f"{cls.__name__}'s attribute {at!r}"
                pairs.append((at, Held(f"{token}.{at}", label, value, name and f"{name}.{at}")))
        items = self._items(pairs)
        what = token, name, classes.shell_of(cls)
        state = token, name, items, classes.members_of(cls), registered
        return rebuild.a_class, what, state, None, None, rebuild.set_class

    def unmet_subclasses(self) -> list[type]:
        """Code that lists the subclasses of a class must find them all. Each is returned once."""
        if not self._lists_subclasses:
            return []
        found: list[type] = list(chain(*map(type.__subclasses__, self._classes)))
        found = [each for each in found if each not in self._classes and self._name_of(each)]
        self._classes += found
        return found


def _name_in_script(obj: Any) -> str | None:
    """Some objects pickle as their name, as functions do: sentinels, type aliases, ufuncs."""
    cls: Any = type(obj)
    if cls.__reduce__ is object.__reduce__ or cls in (typing.NewType, typing.TypeVar):
        return None
    with suppress(Exception):
        is_own = obj.__module__ in modules.SCRIPT_NAMES
        if is_own and id(obj) in map(id, list(modules.script_globals().values())):
            name = obj.__reduce_ex__(5)
            return name if isinstance(name, str) and modules.in_script(name) is obj else None
    return None


def _is_own_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ in modules.SCRIPT_NAMES


def _is_imported(value: object) -> bool:
    is_definition = isinstance(value, FunctionType | type | CachedFunction)
    return travels_by_name(value) if is_definition else isinstance(value, ModuleType)


def _is_light(name: str, value: object) -> bool:
    """Worth sending in case a function looks it up by a name that it computes."""
    is_definition = isinstance(value, (*modules.DEFINITIONS, CachedFunction))
    is_hint = type(value).__module__ == "typing" or type(value).__name__ == "ufunc"
    return not _PYTHONS_OWN.fullmatch(name) and (is_definition or is_hint or bool(simple(value)))


def _cell_text(path: str) -> str | None:
    """A notebook's cell is in no file, and only linecache has its lines."""
    entry = linecache.cache.get(path, ())
    is_cell = len(entry) == 4 and entry[1] is None and entry[0] <= _MAX_CELL_CHARACTERS
    return "".join(entry[2]) if is_cell else None  # type: ignore[misc]
