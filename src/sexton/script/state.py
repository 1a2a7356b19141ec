"""Reads what a worker needs of the client's process: its settings, and its own modules' sources.

It is asked at every submit, so it looks for signs of a change, and reads anew only after one.
"""

import marshal
import os
import pickle
import sys
import threading
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from operator import call
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from sexton.script import assignments, modules, source
from sexton.script.places import AttrPath, Change, Result
from sexton.script.settings import SETTINGS
from sexton.script.variables import ABSENT, simple
from sexton.wire.values import ATOMS

# For each module, and for each setting or place in it: a Change or None, and the pickled value.
# One with no value is a call that configures the module, which workers do not repeat.
Settings = dict[str, dict[str, tuple[Change | None, bytes]]]

_MAX_COMPARED = 1000
_MAX_SOURCE_BYTES = 16 << 20


class ModuleSource(NamedTuple):
    path: str
    text: bytes


def _read(path: str) -> ModuleSource | None:
    with suppress(OSError), open(path, "rb") as file:
        return ModuleSource(os.path.abspath(path), file.read(_MAX_SOURCE_BYTES + 1))
    return None


def _functions(name: str) -> list[CodeType]:
    """The code that the client would run for the module's functions and methods."""
    found = modules.globals_of(sys.modules.get(name))
    held = list(found.values())
    held += [each for cls in held if issubclass(type(cls), type) for each in vars(cls).values()]
    functions = (each for each in held if type(each) is FunctionType)
    return [each.__code__ for each in functions if each.__globals__ is found]


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    consts = [_behaviour(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return code.co_name, code.co_code, code.co_names, consts


def _defines(read: ModuleSource, functions: list[CodeType]) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            codes = [compile(read.text, read.path, "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return False
    for code in codes:
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    defined = list(map(_behaviour, codes))
    written = (each for each in functions if os.path.abspath(each.co_filename) == read.path)
    return all(_behaviour(each) in defined for each in written)


def _was_edited_since(path: object, when: float) -> bool:
    with suppress(OSError):
        return isinstance(path, str) and os.path.getmtime(path) > when
    return False


class Sources:
    """The sources of the user's own modules, as the client imported them.

    Workers run these, whatever is in the files by the time that they start. So an edit changes
    nothing until the client reloads the module, and then it changes all later calls.
    """

    def __init__(self) -> None:
        self.of: dict[str, ModuleSource] = {}
        self.generation = 0  # rises when the client's code changes
        self._began = time.time()
        self._specs: dict[str, object] = {}
        self._functions: dict[str, list[CodeType]] = {}
        self._size = 0

    def refresh(self) -> bool:
        """Returns whether anything has changed."""
        before = dict(self.of), self.generation
        for name, module in list(sys.modules.items()):
            found = modules.globals_of(module)
            spec, is_new = found.get("__spec__"), name not in self._specs
            if not is_new and self._specs[name] is spec and not self._was_patched(name):
                continue
            self._specs[name] = spec
            path = modules.own_file(name)
            if not is_new and (path or _was_edited_since(found.get("__file__"), self._began)):
                self.generation += name not in modules.SCRIPT_NAMES
            if path:
                self._take(name, path)
        return before != (self.of, self.generation)

    def reread(self) -> None:
        """Takes each file as it is now."""
        for name, (path, _) in list(self.of.items()):
            self._take(name, path)
        self.generation += 1

    def _was_patched(self, name: str) -> bool:
        """IPython's autoreload may replace the code of functions, and reload nothing."""
        if name not in self.of or not source.cells() or _functions(name) == self._functions[name]:
            return False
        return _read(self.of[name].path) != self.of[name]

    def _take(self, name: str, path: str) -> None:
        self._size -= len(self.of.pop(name, ModuleSource("", b"")).text)
        read = _read(path)
        if read is None or self._size + len(read.text) > _MAX_SOURCE_BYTES:
            return
        self.of[name], self._functions[name] = read, _functions(name)
        self._size += len(read.text)
        loader = type(modules.globals_of(sys.modules.get(name)).get("__loader__")).__name__
        is_doubtful = loader == "SourceFileLoader" and _was_edited_since(path, modules.IMPORTED_AT)
        if is_doubtful and not _defines(read, self._functions[name]):
            warnings.warn(
                f"{path} was edited after it was imported, so jobs will run other code than this "
                "process does; importlib.reload() it",
                RuntimeWarning,
                stacklevel=1,
            )


def _snapshot(value: Any, depth: int = 4) -> Any:
    """A copy that stays equal to the value for as long as nothing changes in its containers."""
    cls = type(value)
    if depth and cls in (list, tuple):
        return cls(_snapshot(each, depth - 1) for each in value)
    if depth and cls is dict:
        return {key: _snapshot(each, depth - 1) for key, each in list(value.items())}
    return set(value) if cls is set else value


def _probe(place: AttrPath) -> object:
    value = place.value()
    if type(value) in ATOMS:
        return type(value), value
    for kind in (dict, list, set):
        if isinstance(value, kind):
            is_small = len(value) <= _MAX_COMPARED
            return id(value), kind.copy(value) if is_small else len(value)  # type: ignore[arg-type]
    is_definition = isinstance(value, modules.DEFINITIONS)
    return id(value), None if is_definition else getattr(value, "__dict__", None)


def _running() -> Iterator[tuple[str, str]]:
    frames = sys._current_frames()
    for thread in {threading.get_ident(), threading.main_thread().ident or 0}:
        frame = frames.get(thread)
        while frame:
            yield str(frame.f_globals.get("__name__")), frame.f_code.co_qualname.split(".<")[0]
            frame = frame.f_back


class Dumped(NamedTuple):
    pickled: bytes
    holder: object  # keeps its files
    globals: Sequence[str]  # of the script, which functions in it read


class _Reading(NamedTuple):
    module: str
    change: Change | None
    probe: Callable[[], object]
    seen: object  # what the probe gave
    dumped: Dumped | None  # None if it cannot travel


def _with_globals(probe: Callable[[], object], names: Sequence[str]) -> object:
    found = [modules.script_globals().get(name) for name in names]
    return probe(), [simple(each) or id(each) for each in found]


class ClientState:
    def __init__(self, dump: Callable[[object, str], Dumped]) -> None:
        """`dump` pickles a value, and also gets its label."""
        self._dump = dump
        self._sources = Sources()
        self._imports: object = None
        self._cells = 0
        self._changes: list[Change] = []
        self._configuring: dict[str, str] = {}
        self._readings: dict[str, _Reading] = {}
        self._probes: list[Callable[[], object]] = []
        self._seen: list[object] = []
        self._warned: set[str] = set()
        self.assigned: set[int] = set()  # the ids of the modules' objects that are kept up to date
        self.sources = self.settings = b""

    @property
    def generation(self) -> int:
        return self._sources.generation

    def holders(self) -> list[object]:
        return [each.dumped.holder for each in self._readings.values() if each.dumped]

    def is_current(self) -> bool:
        try:
            return (
                self._imports == modules.last_import()
                and self._cells == len(source.cells())
                and list(map(call, self._probes)) == self._seen
            )
        except Exception:  # such as an array, which cannot say whether it equals another
            return False

    def reread_sources(self) -> None:
        self._sources.reread()
        self.sources, self._imports = b"", None

    def refresh(self) -> None:
        imports, cells, generation = modules.last_import(), len(source.cells()), self.generation
        if (imports, cells) != (self._imports, self._cells):
            if self._sources.refresh() or not self.sources:
                self.sources = self._pack_sources()
            own = {name: each.text for name, each in self._sources.of.items()}
            self._changes = assignments.find_changes(own, list(_running()))
            self._configuring = assignments.configuring_calls()
        earlier = self._readings if generation == self.generation else {}
        readings: dict[str, _Reading] = {}
        for label, module, change, probe, read in self._readers():
            with suppress(Exception):
                if (found := earlier[label]).change == change and found.seen == found.probe():
                    readings[label] = found
                    continue
            if reading := self._read(label, module, change, probe, read):
                readings[label] = reading
        settings: Settings = {}
        self.assigned.clear()
        for library, text in self._configuring.items():
            settings[library] = {text: (None, b"")}
        for label, each in readings.items():
            if each.dumped:
                settings.setdefault(each.module, {})[label] = each.change, each.dumped.pickled
            if each.dumped and each.change and Result() not in each.change.place.steps:
                self.assigned.add(id(AttrPath(each.module, each.change.place.steps[:1]).value()))
        self.settings, self._readings = pickle.dumps(settings), readings
        self._probes = [each.probe for each in readings.values()]
        self._seen = [each.seen for each in readings.values()]
        self._imports, self._cells = imports, cells

    def _readers(self) -> Iterator[tuple[str, str, Change | None, Any, Any]]:
        for label, setting in SETTINGS.items():
            if module := sys.modules.get(setting.module):
                probe, read = setting.probe or setting.read, setting.read
                yield label, setting.module, None, partial(probe, module), partial(read, module)
        for change in self._changes:
            place = change.place
            if place.steps:
                yield str(place), place.module, change, partial(_probe, place), place.value
            else:
                yield f"what {change.importers} add to {place}", place.module, change, bool, bool

    def _read(
        self, label: str, module: str, change: Change | None, probe: Any, read: Any
    ) -> _Reading | None:
        try:
            value, seen = read(), _snapshot(probe())
        except Exception:  # a library that is half imported, or of a version that lacks the setting
            return None
        try:
            dumped = None if value is ABSENT else self._dump(value, label)
        except Exception as error:
            dumped = None
            if (change is None or change.by_script) and label not in self._warned:
                self._warned.add(label)
                text = f"{label} cannot reach the workers ({error}); set it in the initializer"
                warnings.warn(text, RuntimeWarning, stacklevel=1)
        if dumped and dumped.globals:
            probe = partial(_with_globals, probe, dumped.globals)
            seen = _snapshot(probe(), 5)
        return _Reading(module, change, probe, seen, dumped)

    def _pack_sources(self) -> bytes:
        """With the script's own under `__main__`, and the package that it is a module of."""
        sources = {name: tuple(each) for name, each in self._sources.of.items()}
        if path := source.path():
            sources["__main__"] = os.path.abspath(path), source.text().encode(errors="replace")
        package = modules.script_globals().get("__package__")
        return zlib.compress(marshal.dumps((sources, package), 2), 1)
