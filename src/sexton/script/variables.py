"""Decides, in a worker, whether a variable of the script has the client's value or its own.

A variable is a global, an attribute of a class or function, a default, or a part of a closure.
Each call brings the client's value of all those that it can reach. Taking them all would undo what
the initializer set up, and empty every cache at each call. So the worker keeps its own value of:

- what the initializer set;
- what the initializer only used, for as long as the client's stays what it was;
- a simple variable (a number, text, None, an empty container) for as long as the client's stays
  what it was. That is where calls keep their caches, so it goes back to the client's value once
  anything changes that came in one call with it.

To show such changes, a call that may have a cache brings a **version** of each of its variables.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import Enum
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from sexton.script import modules, reducers
from sexton.script.copies import setup_check
from sexton.wire.values import ATOMS

_MAPPINGS = {dict, OrderedDict, defaultdict, Counter, WeakKeyDictionary, WeakValueDictionary}
_CONTAINERS = _MAPPINGS | {list, set, deque}

# Among a call's versions, it says that its code may change the environment or the directory.
TOUCHES_PROCESS = "<process>"


class Absent(Enum):
    """Stands for the value of a variable that has none."""

    ABSENT = 0


ABSENT = Absent.ABSENT


def is_empty_container(value: Any) -> bool:
    return type(value) in _CONTAINERS and not value


def simple(value: Any) -> tuple[object, ...] | None:
    """What to compare a simple value by."""
    cls = type(value)
    if cls is float or cls is complex:
        return cls, repr(value)  # -0.0 equals 0.0, and nan equals nothing
    if cls in ATOMS or value is ABSENT:
        return cls, value
    return (cls,) if is_empty_container(value) or (cls is tuple and not value) else None


class Variable(NamedTuple):
    key: str  # a global's name, or the token of a function or class with a name behind it
    get: Callable[[], Any]
    put: Callable[[Any], object]


def item(key: str, mapping: dict[str, Any], name: str) -> Variable:
    def put(value: object) -> None:
        if value is ABSENT:
            mapping.pop(name, None)
        else:
            mapping[name] = value

    return Variable(key, partial(mapping.get, name, ABSENT), put)


def attribute(key: str, owner: object, name: str) -> Variable:
    return Variable(key, partial(vars(owner).get, name, ABSENT), partial(setattr, owner, name))


def contents_of(held: CellType) -> Any:
    with suppress(ValueError):
        return held.cell_contents
    return ABSENT


def cell(key: str, held: CellType) -> Variable:
    def put(value: object) -> None:
        if value is not ABSENT:
            held.cell_contents = value

    return Variable(key, partial(contents_of, held), put)


def default(key: str, function: FunctionType, index: int) -> Variable:
    def put(value: object) -> None:
        were = function.__defaults__ or ()
        function.__defaults__ = (*were[:index], value, *were[index + 1 :])

    return Variable(key, lambda: (*(function.__defaults__ or ()), ABSENT)[index], put)


def _state(value: object) -> tuple[int, int]:
    is_data = type(value) not in ATOMS and not isinstance(value, modules.DEFINITIONS)
    return id(value), reducers.digest_or_id(value) if is_data else 0


def _size_or_self(variable: Variable) -> object:
    value = variable.get()
    return (id(value), len(value)) if type(value) in _CONTAINERS else simple(value) or id(value)


class Variables:
    def __init__(self) -> None:
        self._sent: dict[str, tuple[object, ...] | None] = {}
        self._pinned: set[str] = set()  # by the initializer, whatever the client has
        self._initialized: set[str] = set()  # by the initializer, until the client's changes
        self._used: dict[str, int | None] = {}  # by the initializer, and the version then
        self._versions: dict[str, int] = {}
        self._together: set[frozenset[str]] = set()  # keys that have come in one call
        self._stale: set[str] = set()
        # Of the call that is being loaded:
        self._received: dict[str, Variable] = {}
        self._owners: dict[str, object] = {}
        self._resets: dict[str, Callable[[], object]] = {}
        self._brought: dict[str, int] = {}
        self._caches: list[Callable[[], object]] = []  # each gives the size of one
        self._last_kept: list[Callable[[], object]] = []  # resets, for the call that was loaded
        self.is_loading = False

    def set_by_initializer(self) -> set[str]:
        return self._pinned | self._initialized

    def receive(self, variable: Variable, value: Any) -> None:
        key = variable.key
        if key in self._received:  # the function and its arguments may both bring it
            return
        self._received[key], self.is_loading = variable, True
        is_new, was = key not in self._sent, self._sent.get(key)
        now = self._sent[key] = simple(value)
        is_present = variable.get() is not ABSENT
        if is_present and key in self._pinned:
            return
        if value is ABSENT:
            keeps = is_new or was == now
        else:
            keeps = is_present and (key in self._used or (now is not None and was == now))
        if keeps:
            self._resets[key] = partial(variable.put, value)
        else:
            variable.put(value)
            self._initialized.discard(key)

    def receive_owner(self, token: str, owner: object, known: Iterable[str]) -> None:
        """Attributes that calls give to a function or class, beyond the known ones, are caches."""

        def reset() -> None:
            for name in vars(owner).keys() - known:
                if not name.startswith("__") and f"{token}.{name}" not in self._pinned:
                    delattr(owner, name)

        self._owners[token] = owner
        self.receive_cache(token, reset)

    def receive_cache(self, key: str, reset: Callable[[], object]) -> None:
        self._resets[key], self.is_loading = reset, True

    def receive_cached_function(self, token: str, function: Any) -> None:
        self._caches.append(lambda: function.cache_info().misses)
        self.receive_cache(token, function.cache_clear)

    def receive_versions(self, versions: dict[str, int]) -> None:
        self._brought |= versions
        self.is_loading = True

    def end_loading(self) -> None:
        """Call it once a function and its arguments are loaded."""
        brought = self._brought
        changed = {key for key, now in brought.items() if self._versions.get(key, now) != now}
        if changed:
            outdated = {keys for keys in self._together if not changed.isdisjoint(keys)}
            self._together -= outdated
            self._stale.update(*outdated)
            setup_check.forget()
        if brought:
            self._versions |= brought
            self._together.add(frozenset(brought))
        for key, reset in self._resets.items():
            if key in self._used:
                if brought.get(key, self._used[key]) != self._used[key]:
                    del self._used[key]
                    reset()
            elif key in self._stale and key not in self._initialized:
                reset()
        self._stale.difference_update(self._received, self._resets)
        own = (self._received.keys() & self._resets) - self._initialized - self._used.keys()
        self._last_kept = [self._resets[key] for key in own]
        if brought and not setup_check.is_over:
            self._check_setup()
        elif brought:
            setup_check.forget()
        self._received, self._owners, self._resets, self._brought = {}, {}, {}, {}
        self._caches, self.is_loading = [], False

    def _check_setup(self) -> None:
        kept, copies = self._caches, {}
        for key, variable in self._received.items():
            if self._sent[key] is not None:
                kept.append(partial(_size_or_self, variable))
            elif key not in self._resets and key not in self._pinned and "." not in key:
                copies[key] = variable.get()
        setup_check.before_call(kept, copies, TOUCHES_PROCESS in self._brought)

    def take_clients_values(self) -> None:
        """For a call that must see nothing of earlier ones. What the initializer set stays."""
        while self._last_kept:
            self._last_kept.pop()()
        setup_check.forget()

    def initialize(self, initializer: Callable[[], object]) -> None:
        """Runs the initializer, which has just been loaded, and notes what it sets and uses."""
        received, owners, versions = self._received, self._owners, self._brought
        self.end_loading()

        def others() -> dict[str, object]:
            found = dict(modules.script_globals())
            for token, owner in owners.items():
                found |= {f"{token}.{name}": value for name, value in vars(owner).items()}
            return {key: value for key, value in found.items() if key not in received}

        values = {key: each.get() for key, each in received.items()}
        states, before = {key: _state(value) for key, value in values.items()}, others()
        initializer()
        setup_check.forget()
        self._pinned = {key for key, now in others().items() if before.get(key, ABSENT) is not now}
        for key, variable in received.items():
            was_simple = self._sent[key] is not None and values[key] is not ABSENT
            if _state(variable.get()) != states[key]:
                (self._initialized if was_simple else self._pinned).add(key)
            elif states[key][1] and self._sent[key] is None:
                self._used[key] = versions.get(key)


variables = Variables()
