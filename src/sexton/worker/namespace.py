"""The worker's `__main__`, in which the functions of the client's script or notebook live.

It also holds what else the worker has from its client: settings, sources and log handlers.
"""

import logging
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

from sexton.contain.messages import RelayFunction, WorkerSetup
from sexton.script import modules, rebuild, reducers
from sexton.script.copies import watch
from sexton.script.variables import variables
from sexton.wire import value_files, values
from sexton.worker import current, imports, log_records, reset
from sexton.worker.child import Child
from sexton.worker.settings import SettingsApplier


def _set_function(set_state: Any, function: FunctionType, state: Any) -> Any:
    """For a call that was stored as plain cloudpickle, by the first release."""
    rebuild.set_globals(function.__globals__, list(state[1]["__globals__"].items()))
    state[1]["__globals__"] = {}
    return set_state(function, state)


_HOOK = values.StateHook(b"_function_setstate", lambda: _set_function)


def load(stored: values.Stored) -> Any:
    return values.load(stored, rebuild.directory, _HOOK)


def _read(stored: values.Stored) -> bytes:
    if isinstance(stored, bytes):
        return stored
    with value_files.open_in_worker(rebuild.directory, stored[0]) as file:
        return file.read()


class Namespace:
    def __init__(
        self, setup: WorkerSetup, baseline: reset.Baseline, relay: RelayFunction, external: bool
    ) -> None:
        sys.modules["__main__"] = ModuleType("__main__")
        self._setup = setup
        self._baseline = baseline
        shares_memory = setup.private and not setup.is_remote
        self.child = Child(setup.number, setup.authkey, relay if shares_memory else lambda *_: None)
        self._sources = imports.SourceFinder(prefers_files=external or setup.is_retry)
        self._settings = SettingsApplier(load, setup.imports_script or bool(setup.initializer))
        self._records = log_records.RelayHandler(relay, self.child.name, setup.private)
        self._imported: list[str] = []
        imports.observe(self._after_import, self._around_import)

    def _after_import(self, name: str) -> None:
        self._imported.append(name)
        self.child.on_import(name)
        self._settings.apply_to(name)

    @contextmanager
    def _around_import(self) -> Iterator[None]:
        def client_has_imported() -> bool:
            return any(name in self._sources for name in self._imported)

        with self._baseline.keeping_changes(), self._settings.despite_import(client_has_imported):
            yield
        imported, self._imported = self._imported, []
        for name in imported:
            if path := modules.own_file(name):
                self._watch_module(name, path)

    def _watch_module(self, name: str, path: str) -> None:
        """Each worker has its own copy of the module, which may differ from the client's."""
        self._watch_generators(name)
        if name not in self._sources:
            with suppress(OSError), open(path, "rb") as file:
                key = f"{self._setup.workers}/{os.path.abspath(path)}"
                watch.note("imported", path, key, str(zlib.crc32(file.read())))

    def _watch_generators(self, module: str) -> None:
        for name, value in list(modules.globals_of(sys.modules.get(module)).items()):
            if reducers.is_random(type(value)) and not self._is_reseeded(module, name):
                label = f"the {type(value).__name__} in {module}.{name}"
                watch.add("drew", value, label, f"{self._setup.workers}/{label}", lasts=True)

    def _is_reseeded(self, module: str, name: str) -> bool:
        texts = self._sources.text_of(module), self._sources.text_of("__main__")
        return any(f"{name}.seed(".encode() in text for text in texts)

    def update(self, settings: values.Stored | None, sources: values.Stored | None) -> None:
        if sources:
            self._sources.update(_read(sources))
        if settings:
            self._settings.update(_read(settings))
            self._records.follow_client()
        variables.end_loading()

    def prepare(self) -> tuple[Callable[[], object] | None, Any]:
        """Returns the initializer, with its arguments, and the finalizer."""
        setup = self._setup
        self.update(None, setup.sources)
        if setup.imports_script:
            self._import_script()
        self.update(setup.settings, None)
        for name in setup.preload:
            __import__(name)
        if setup.initializer is None:
            return None, None
        variables.end_loading()
        function, arguments, finalizer = load(setup.initializer)
        return partial(function or tuple, *arguments if function else ()), finalizer

    def initialize(self, initializer: Callable[[], object] | None) -> None:
        if initializer:
            with self._records.replaceable():
                variables.initialize(initializer)

    def _import_script(self) -> None:
        """Its own `basicConfig` must find handlers, or it might empty the client's log."""
        current.is_importing_script = True
        logging.root.addHandler(self._records)
        try:
            self._sources.import_script()
        finally:
            logging.root.removeHandler(self._records)
            current.is_importing_script = False
        self._watch_generators("__main__")
