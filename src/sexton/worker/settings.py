"""Gives a worker the settings of its client, each as soon as its module is imported."""

import importlib
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from sexton.contain.startup import say
from sexton.script import places
from sexton.script.copies import watch
from sexton.script.settings import SETTINGS


class SettingsApplier:
    def __init__(self, load: Callable[[bytes], Any], runs_own_setup: bool) -> None:
        """`runs_own_setup`: an initializer or an import of the script may configure libraries."""
        self._load = load
        self._runs_own_setup = runs_own_setup
        self._wanted: dict[str, dict[str, tuple[places.Change | None, bytes]]] = {}
        self._applied: dict[str, bytes] = {}
        self._values: dict[str, Any] = {}  # of the rows of SETTINGS that have been applied
        self._later: dict[str, tuple[places.Change, bytes]] = {}

    def update(self, pickled: bytes) -> None:
        """Only what the client has changed is applied, so what the initializer set may stay."""
        self._wanted = pickle.loads(pickled)
        for module in list(self._wanted):
            if module in sys.modules:
                self.apply_to(module)
        self._apply_later()

    def apply_to(self, module: str) -> None:
        """Also called straight after the module's import, which may be inside another's."""
        for label, (change, pickled) in self._wanted.get(module, {}).items():
            if self._applied.get(label) == pickled:
                continue
            self._applied[label] = pickled
            if not pickled:
                if not self._runs_own_setup:
                    watch.note("configured", label, "", "")
                continue
            if change is None:
                with self._reporting(label):
                    self._values[label] = self._load(pickled)[1]
                    SETTINGS[label].apply(sys.modules[module], self._values[label])
                continue
            self._later[label] = change, pickled
            if change.importers is None and change.place.steps:
                with suppress(Exception):  # it may refer to a module that is half imported
                    places.put(change, self._load(pickled)[1])

    def _apply_later(self) -> None:
        while self._later:
            for change, _ in list(self._later.values()):
                for importer in change.importers or ():
                    with suppress(Exception):  # a call that needs it will say why
                        importlib.import_module(importer)
            later, self._later = self._later, {}
            for label, (change, pickled) in later.items():
                if change.place.steps:
                    with self._reporting(label):
                        places.put(change, self._load(pickled)[1])

    @contextmanager
    def despite_import(self, client_has_imported: Callable[[], bool]) -> Iterator[None]:
        """A module may change a setting as it is imported. In the client, the script came after."""
        before = self._probe()
        yield
        self._apply_later()
        for label, now in self._probe().items():
            setting = SETTINGS[label]
            has_changed = before.get(label, now) != now and client_has_imported()
            if setting.merges or has_changed:
                with self._reporting(label):
                    setting.apply(sys.modules[setting.module], self._values[label])

    def _probe(self) -> dict[str, str]:
        found = {}
        for label in list(self._values):
            setting = SETTINGS[label]
            with suppress(Exception):
                probe = setting.probe or setting.read
                found[label] = "" if setting.merges else repr(probe(sys.modules[setting.module]))
        return found

    @staticmethod
    @contextmanager
    def _reporting(label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"a worker could not take over {label} from its client: {error!r}")
