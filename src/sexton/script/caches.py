"""What the client has done to the cache of an `lru_cache`, which workers must follow."""

from collections.abc import Callable
from functools import lru_cache, update_wrapper
from typing import Any

from sexton.script.reducers import CachedFunction, digest
from sexton.wire.values import INLINE_BYTES

OWN_NAMES = ("cache_parameters", "cache_clear", "cache_result")  # attributes that never travel
_VARIADIC = 0x04 | 0x08  # the flags of code that takes *args or **kwargs


def is_getter(function: Any) -> bool:
    """A cached function with no parameters, such as `get_settings()`, stands for one object."""
    code = getattr(getattr(function, "__wrapped__", None), "__code__", None)
    if type(function) is not CachedFunction or code is None:
        return False
    return not (code.co_argcount or code.co_kwonlyargcount or code.co_flags & _VARIADIC)


class _CountedClear:
    """Takes the place of `cache_clear`, which otherwise may leave no trace."""

    def __init__(self, clear: Callable[[], None]) -> None:
        self._clear = clear
        self.count = 0

    def __call__(self) -> None:
        self.count += 1
        self._clear()


def state_of(function: Any) -> tuple[int, tuple[object, ...]]:
    """A version of its cache, and a getter's result if it has one that is small and can travel."""
    clear = vars(function).setdefault("cache_clear", _CountedClear(function.cache_clear))
    count = getattr(clear, "count", 0)
    try:
        if is_getter(function) and function.cache_info().currsize:
            return digest(result := function(), INLINE_BYTES) ^ count, (result,)
    except Exception:  # each worker makes its own
        pass
    return count, ()


def make(wrapped: Any, settings: dict[str, Any]) -> Any:
    """In a worker. A getter returns what is in its `cache_result`, if anything is."""
    made = lru_cache(**settings)(wrapped)
    if is_getter(made):
        result: list[object] = []
        getter = update_wrapper(lambda: result.pop() if result else wrapped(), wrapped)
        made = lru_cache(**settings)(getter)
        vars(made).update(__wrapped__=wrapped, cache_result=result)
    return made
