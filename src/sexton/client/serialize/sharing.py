"""A stand-in for a large argument, which is pickled once and sent once to each node."""

import threading
from collections.abc import Callable
from typing import Any

from sexton.model.units import show_size
from sexton.store.client_store import ValueRef
from sexton.worker import shared


class Gathering(threading.local):
    """The stand-ins that this thread's pickler has met, and whose it is."""

    origin: object = None
    met: list[ValueRef]


gathering = Gathering()


class Shared:
    def __init__(self, ref: ValueRef, origin: object) -> None:
        assert isinstance(ref.value, tuple)
        self._ref = ref
        self._file = ref.value
        self._origin = origin

    def __repr__(self) -> str:
        return f"<sexton shared value of {show_size(self._file[1])}>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[str, int]]:
        if gathering.origin is not self._origin:
            raise TypeError("a shared value can be given only to jobs of the pool that made it")
        gathering.met += [self._ref, *self._ref.shared]
        return shared.load, self._file
