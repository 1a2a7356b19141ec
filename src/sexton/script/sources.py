"""The sources of the user's own modules, as the client imported them.

Workers run these, whatever is in the files by the time that they start. So an edit changes nothing
until the client reloads the module, and then it changes all later calls.
"""

import os
import sys
import time
import warnings
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from sexton.script import modules, source

MAX_BYTES = 16 << 20
_IMPORTED_AT = time.time() - time.process_time() - 1


class ModuleSource(NamedTuple):
    path: str
    text: bytes


def _read(path: str) -> ModuleSource | None:
    with suppress(OSError), open(path, "rb") as file:
        return ModuleSource(os.path.abspath(path), file.read(MAX_BYTES + 1))
    return None


def _functions(name: str) -> list[CodeType]:
    """The code that the client would run for the module's functions and methods."""
    found = modules.globals_of(sys.modules.get(name))
    held = list(found.values())
    held += [each for cls in held if issubclass(type(cls), type) for each in vars(cls).values()]
    return [
        each.__code__ for each in held if type(each) is FunctionType and each.__globals__ is found
    ]


def _behaviour(code: CodeType) -> tuple[Any, ...]:
    constants = [
        _behaviour(each) if isinstance(each, CodeType) else each for each in code.co_consts
    ]
    return code.co_name, code.co_code, code.co_names, constants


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
        if read is None or self._size + len(read.text) > MAX_BYTES:
            return
        self.of[name], self._functions[name] = read, _functions(name)
        self._size += len(read.text)
        loader = type(modules.globals_of(sys.modules.get(name)).get("__loader__")).__name__
        is_doubtful = loader == "SourceFileLoader" and _was_edited_since(path, _IMPORTED_AT)
        if is_doubtful and not _defines(read, self._functions[name]):
            warnings.warn(
                f"{path} was edited after it was imported, so jobs will run other code than this "
                "process does; importlib.reload() it",
                RuntimeWarning,
                stacklevel=1,
            )
