"""Makes the empty shell of a class that travels by value. Its attributes are set afterwards.

The script's own metaclasses and `__init_subclass__` have done their work in the client, and what
they made travels with the rest. So they do not run again. Those of libraries do.
"""

import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from typing import Any, NamedTuple

from sexton.script import modules
from sexton.wire.values import ATOMS


class ClassShell(NamedTuple):
    metaclass: type
    name: str
    bases: tuple[Any, ...]
    body: dict[str, Any]


def shell_of(cls: type) -> ClassShell:
    held = vars(cls)
    if issubclass(cls, Enum):
        body = {name: each._value_ for name, each in cls.__members__.items()}
    else:  # a library's hook may want such attributes as a name
        body = {name: each for name, each in held.items() if type(each) in ATOMS and name[0] != "_"}
    body |= {name: held[name] for name in ("__module__", "__slots__") if name in held}
    if isinstance(held.get("__dict__"), property):  # which cannot be set later
        body["__dict__"] = held["__dict__"]
    body["__qualname__"] = cls.__qualname__
    is_tuple = issubclass(cls, tuple)  # whose `__orig_bases__` may be the function NamedTuple
    bases = cls.__bases__ if is_tuple else held.get("__orig_bases__", cls.__bases__)
    return ClassShell(type(cls), cls.__name__, bases, body)


def members_of(cls: type) -> dict[str, dict[str, Any]]:
    """What an enum's own `__init__` has given to each member."""
    members = cls.__members__ if issubclass(cls, Enum) else {}
    return {
        name: {key: value for key, value in vars(member).items() if not key.endswith("_")}
        for name, member in members.items()
    }


@contextmanager
def _without_hooks(classes: list[type]) -> Iterator[None]:
    name = "__init_subclass__"
    hooks = {cls: vars(cls)[name] for cls in classes if name in vars(cls)}
    for cls in hooks:
        type.__delattr__(cls, name)
    try:
        yield
    finally:
        for cls, hook in hooks.items():
            type.__setattr__(cls, name, hook)


def _make(shell: ClassShell, is_passed_over: Callable[[type], bool]) -> type:
    bases = types.resolve_bases(shell.bases)
    maker: Any = next(each for each in shell.metaclass.__mro__ if not is_passed_over(each))
    body = maker.__prepare__(shell.name, bases)
    for name, value in shell.body.items():
        body[name] = value
    if bases is not shell.bases:
        body["__orig_bases__"] = shell.bases
    with _without_hooks([each for base in bases for each in base.__mro__ if is_passed_over(each)]):
        made: type = maker.__new__(shell.metaclass, shell.name, bases, body)
    if isinstance(made, maker):
        maker.__init__(made, shell.name, bases, body)
    return made


def make(shell: ClassShell, has_travelled: Callable[[type], bool]) -> type:
    with suppress(Exception):
        return _make(shell, has_travelled)
    # A hook in one of the user's modules may need the body of the class, or its keywords.
    return _make(shell, lambda cls: has_travelled(cls) or bool(modules.own_file(cls.__module__)))
