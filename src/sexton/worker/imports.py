"""Makes a worker import the client's own modules as the client has them, and reports imports."""

import importlib
import importlib.util
import linecache
import marshal
import os
import sys
import threading
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from sexton.script import modules


def _read(spec: ModuleSpec) -> bytes | None:
    with suppress(OSError, AttributeError):
        text: bytes = spec.loader.get_data(spec.origin)  # type: ignore[union-attr]
        return text
    return None


def _show_in_tracebacks(path: str, text: str) -> None:
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path


class _ClientsLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: bytes) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, name: str) -> CodeType:
        _show_in_tracebacks(self.path, importlib.util.decode_source(self._text))
        return compile(self._text, self.path, "exec", dont_inherit=True)


class SourceFinder:
    """A finder on `sys.meta_path`."""

    def __init__(self, prefers_files: bool) -> None:
        """If it `prefers_files`, it supplies only the modules that no other finder has."""
        self._prefers_files = prefers_files
        self._sources: dict[str, tuple[str, bytes]] = {}
        sys.meta_path.insert(0, self)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def text_of(self, name: str) -> bytes:
        return self._sources.get(name, ("", b""))[1]

    def update(self, packed: bytes) -> None:
        self._sources, package = marshal.loads(zlib.decompress(packed))
        modules.script_globals()["__package__"] = package
        if script := self._sources.get("__main__"):
            modules.script_globals()["__file__"] = script[0]
            _show_in_tracebacks(script[0], script[1].decode())

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._sources or target is not None:  # a reload is to read the file
            return None
        file, text = self._sources[name]
        others = (each for each in sys.meta_path if each is not self and hasattr(each, "find_spec"))
        found = next(filter(None, (each.find_spec(name, path) for each in others)), None)
        if found and found.has_location and (self._prefers_files or _read(found) == text):
            return found
        if self._prefers_files and os.path.exists(file):
            return importlib.util.spec_from_file_location(name, file)
        if found and found.origin and found.origin.endswith(".py") and not os.path.exists(file):
            file = found.origin  # so that it finds the files beside it
        loader = _ClientsLoader(name, file, text)
        return importlib.util.spec_from_file_location(name, file, loader=loader)

    def import_script(self) -> None:
        """As `spawn` does, but into the worker's own `__main__`."""
        path, text = self._sources["__main__"]
        main = sys.modules["__mp_main__"] = sys.modules["__main__"]
        main.__name__ = "__mp_main__"
        exec(compile(text.decode(), path, "exec", dont_inherit=True), vars(main))


def observe(
    after_each: Callable[[str], None], around_outermost: Callable[[], AbstractContextManager[None]]
) -> None:
    """Python has no hook for the end of an import, so this wraps the step that runs a module."""
    bootstrap: Any = importlib._bootstrap
    load, importing = bootstrap._load_unlocked, threading.local()

    def load_and_report(spec: ModuleSpec) -> Any:
        if not getattr(importing, "is_inside", False):
            importing.is_inside = True
            try:
                with around_outermost():
                    return load_and_report(spec)
            finally:
                importing.is_inside = False
        module = load(spec)
        after_each(spec.name)
        return module

    # Tracebacks and warnings pass over the frames that have this for the name of their file.
    filename = load.__code__.co_filename
    load_and_report.__code__ = load_and_report.__code__.replace(co_filename=filename)
    bootstrap._load_unlocked = load_and_report
