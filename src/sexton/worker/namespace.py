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
_DEFINITIONS = (FunctionType, ModuleType, type)


def _simple(value: object) -> tuple[type, object] | None:
    """What to compare a simple value by."""
    if type(value) in (float, complex):
        return type(value), repr(value)  # -0.0 equals 0.0, and nan equals nothing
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
        self._hook = values.Hook("_function_setstate", lambda: self._set_function)

    def load(self, stored: values.Stored) -> Any:
        return values.load(stored, self._directory, self._hook)

    def initialize(self, stored: values.Stored) -> Any:
        """Runs the initializer, and returns the finalizer."""
        function, arguments, finalizer = self.load(stored)
        before = dict(self._globals)
        if function:
            function(*arguments)
        self._pinned = {
            name
            for name, value in self._globals.items()
            if not self._sent.get(name)
            and not (value is before.get(name) and isinstance(value, _DEFINITIONS))
        }
        return finalizer

    def _set_function(self, set_state: Any, function: FunctionType, state: Any) -> Any:
        if function.__globals__ is self._globals:
            sent = state[1]["__globals__"]
            for name, value in list(sent.items()):
                simple = _simple(value)
                unchanged = simple is not None and self._sent.get(name) == simple
                if name in self._globals and (unchanged or name in self._pinned):
                    del sent[name]
                self._sent[name] = simple
        return set_state(function, state)
