"""What this process has imported: which modules are the user's own, and what each one holds."""

import re
import sys
import threading
import time
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

INSTALLED = re.compile(r"/(site|dist)-packages(/|$)|/python3\.?\d+t?(\.zip|/lib-dynload)?$")
# multiprocessing gives the script the second name, and so does a worker that imports it.
SCRIPT_NAMES = ("__main__", "__mp_main__")
DEFINITIONS = (FunctionType, BuiltinFunctionType, ModuleType, type)
# The user's modules that came before this one were imported since then.
IMPORTED_AT = time.time() - time.process_time() - 1
_UNINDEXED = frozenset({type(None), bool, int, float, complex, str, bytes, tuple, *DEFINITIONS})


def script_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def globals_of(module: object) -> dict[str, Any]:
    """Unlike `vars`, this does not make a lazy module load itself."""
    is_module = issubclass(type(module), ModuleType)  # cffi's libraries only claim to be
    return object.__getattribute__(module, "__dict__") if is_module else {}


def in_script(qualified_name: str) -> Any:
    """The function or class that the script has under a name such as `Outer.Inner`, or None."""
    first, *rest = qualified_name.split(".")
    found = script_globals().get(first)
    for name in rest:
        found = vars(found).get(name) if isinstance(found, type) else None
    return found


def is_standard(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names


def own_file(name: str) -> str | None:
    """The source of an imported module that is neither installed nor part of Python."""
    path = globals_of(sys.modules.get(name)).get("__file__")
    if not isinstance(path, str) or not path.endswith(".py") or INSTALLED.search(path):
        return None
    is_ours = name.partition(".")[0] == "sexton"
    return None if is_ours or name in SCRIPT_NAMES or is_standard(name) else path


def was_made_in_memory(name: str) -> bool:
    """No other process could import such a module."""
    found = globals_of(module := sys.modules.get(name))
    is_top_level = type(module) is ModuleType and "." not in name and name not in SCRIPT_NAMES
    return is_top_level and not (found.get("__spec__") or found.get("__file__"))


def last_import() -> tuple[int, int, int]:
    """Differs after any import or reload, as both put their module at the end of `sys.modules`."""
    try:
        last = next(reversed(sys.modules.values()))
    except RuntimeError:  # another thread is importing
        return 0, 0, 0
    found = last.__dict__ if type(last) is ModuleType else globals_of(last)
    return len(sys.modules), id(last), id(found.get("__spec__"))


class _Owners:
    """Finds the module that holds an object under a name. It keeps no object alive."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._names: dict[int, tuple[str, str]] = {}
        self._indexed: dict[str, int] = {}
        self._last_import: object = None

    def find(self, value: object) -> tuple[str, str] | None:
        found = self._names.get(id(value))
        still_holds = found and globals_of(sys.modules.get(found[0])).get(found[1]) is value
        return found if still_holds else None

    def refresh(self) -> None:
        with self._lock:
            if self._last_import == (now := last_import()):
                return
            self._last_import = now
            # A module comes after those that it imports, so the first holder is the definer.
            for module, found in self._new_modules():
                for name, value in list(found.items()):
                    is_data = type(value) not in _UNINDEXED and str(name)[:2] != "__"
                    if is_data and not self.find(value):
                        self._names[id(value)] = module, name

    def _new_modules(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, module in list(sys.modules.items()):
            found = globals_of(module)
            spec = id(found.get("__spec__"))
            if self._indexed.get(name) != spec:
                self._indexed[name] = spec
                # At a prompt, `builtins._` holds the user's last value.
                if name not in (*SCRIPT_NAMES, "builtins") and not was_made_in_memory(name):
                    yield name, found


owners = _Owners()
