"""A place in a module, such as `config.LEVEL`, and how a worker gives it the client's value."""

import sys
from contextlib import suppress
from types import ModuleType
from typing import Any, NamedTuple

from sexton.script import modules
from sexton.script.variables import ABSENT


class Key(NamedTuple):
    """A step into a container. A step to an attribute is its name."""

    key: object


class Result(NamedTuple):
    """A step from a cached getter to what it returns."""


def _is_unloaded(owner: object, name: str) -> bool:
    """A module of Python's own would import it on request, so nobody has changed it yet."""
    is_standard = type(owner) is ModuleType and modules.is_standard(owner.__name__)
    return is_standard and not name.startswith("__") and name not in vars(owner)


class AttrPath(NamedTuple):
    module: str
    steps: tuple[str | Key | Result, ...] = ()

    def __str__(self) -> str:
        steps = (
            f"[{each.key!r}]" if isinstance(each, Key) else f".{each}" if each else "()"
            for each in self.steps
        )
        return self.module + "".join(steps)

    @property
    def parent(self) -> "AttrPath":
        return AttrPath(self.module, self.steps[:-1])

    def value(self, *, may_compute: bool = False) -> Any:
        found: Any = sys.modules.get(self.module, ABSENT)
        with suppress(Exception):
            for step in self.steps:
                if isinstance(step, Key):
                    found = found.get(step.key, ABSENT)
                elif isinstance(step, Result):
                    found = found() if may_compute or found.cache_info().currsize else ABSENT
                elif not may_compute and _is_unloaded(found, step):
                    return ABSENT
                elif isinstance(found, type) and step in vars(found):
                    found = vars(found)[step]  # a classmethod, say, as it is
                else:
                    found = getattr(found, step)
            return found
        return ABSENT

    def then(self, step: str | Key | Result) -> "AttrPath":
        """A module on the way begins a new place, whatever name it was reached by."""
        place = AttrPath(self.module, (*self.steps, step))
        held = {} if self.steps else modules.globals_of(sys.modules.get(self.module))
        found = held.get(step) if isinstance(step, str) else None
        is_module = isinstance(found, ModuleType) and sys.modules.get(found.__name__) is found
        return AttrPath(found.__name__) if found and is_module else place


class Change(NamedTuple):
    place: AttrPath
    in_place: bool  # the container there is changed, and not replaced
    by_script: bool
    # The own modules that imported it before the change. None if one did so afterwards.
    importers: tuple[str, ...] | None = ()


def is_container(value: object) -> bool:
    return any(hasattr(type(value), name) for name in ("__setitem__", "discard"))


def put(change: Change, value: Any) -> None:
    """In a worker. A container keeps its identity, as other modules may have imported it."""
    own, step = change.place.value(may_compute=True), change.place.steps[-1]
    if change.in_place and type(own) is type(value):
        if isinstance(own, dict):
            for key in own.keys() - value.keys():
                del own[key]
            own.update(value)
        elif hasattr(own, "__dict__") and not isinstance(own, list | set):
            vars(own).update(vars(value))
        elif hasattr(own, "extend") or hasattr(own, "discard"):
            own.clear()
            (own.update if hasattr(own, "discard") else own.extend)(value)
        else:
            own[...] = value
    elif isinstance(step, Key):
        change.place.parent.value(may_compute=True)[step.key] = value
    elif isinstance(step, str):
        setattr(change.place.parent.value(may_compute=True), step, value)
