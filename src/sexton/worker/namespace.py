"""The worker's `__main__`, in which the functions of the client's script or notebook live.

Each function arrives with the client's current value of every global that it uses. Taking them all
would undo what the initializer set up, and empty every cache at each call. So the worker keeps:

- what the initializer's globals hold, unless they are definitions or simple values;
- its own value of a simple global (a number, text, None, an empty container) for as long as the
  client's value stays what it was.
"""

import sys
from types import FunctionType, ModuleType
from typing import Any

from sexton.wire import values

_CONTAINERS = (dict, list, set, tuple)


def _simple(value: object) -> tuple[type, object] | None:
    """What to compare a simple value by."""
    if type(value) in values.ATOMS:
        return type(value), value
    return (type(value), None) if type(value) in _CONTAINERS and not value else None


class Namespace:
    def __init__(self, directory: str) -> None:
        self._directory = directory
        main = sys.modules["__main__"] = ModuleType("__main__")
        self._globals = vars(main)
        self._sent: dict[str, tuple[type, object] | None] = {}
        self._pinned: set[str] = set()

    def load_initializer(self, stored: values.Stored) -> Any:
        loaded = self.load(stored)
        self._pinned = {
            name
            for name, simple in self._sent.items()
            if not simple and not isinstance(self._globals[name], FunctionType | ModuleType | type)
        }
        return loaded

    def load(self, stored: values.Stored) -> Any:
        if isinstance(stored, bytes) and b"main_globals" not in stored:
            return values.load(stored, self._directory)
        before = dict(self._globals)
        try:
            return values.load(stored, self._directory)
        finally:
            for name, value in list(self._globals.items()):
                if name in before and value is before[name]:
                    continue
                simple = _simple(value)
                unchanged = simple is not None and self._sent.get(name) == simple
                if name in before and (unchanged or name in self._pinned):
                    self._globals[name] = before[name]
                self._sent[name] = simple
