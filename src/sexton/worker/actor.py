"""What an actor's worker runs. Journals hold pickles that name these functions."""

from collections.abc import Callable
from typing import Any

from sexton.worker.coroutines import Awaiter


class Instance:
    def __init__(self, made: object) -> None:
        self._object = made
        self._awaiter = Awaiter()

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._awaiter.finish(getattr(self._object, method)(*args, **kwargs))

    def end(self) -> None:
        self._awaiter.close()
        self._object = None  # which runs its destructor


_instance = Instance(None)


def make(cls: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    global _instance
    _instance = Instance(cls(*args, **kwargs))


def call(method: str, /, *args: Any, **kwargs: Any) -> Any:
    return _instance.call(method, *args, **kwargs)


def end() -> None:
    _instance.end()
