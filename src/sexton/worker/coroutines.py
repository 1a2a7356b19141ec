"""Runs what an `async def` function returns."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import CoroutineType
from typing import Any


class Awaiter:
    """It keeps one event loop, so that what one call leaves on it is there for the next."""

    def __init__(self) -> None:
        self._runner: Any = None

    def run(self, awaitable: Awaitable[Any]) -> Any:
        """If a signal's handler raises, the coroutine is cancelled first, and so cleans up."""
        import asyncio  # slow to import

        self._runner = self._runner or asyncio.Runner()
        loop = self._runner.get_loop()
        task = asyncio.ensure_future(awaitable, loop=loop)
        try:
            return loop.run_until_complete(task)
        finally:
            if task.cancel():
                with suppress(Exception, asyncio.CancelledError):
                    loop.run_until_complete(task)

    def finish(self, value: Any) -> Any:
        return self.run(value) if type(value) is CoroutineType else value

    def close(self) -> None:
        if self._runner:
            self._runner.close()


def finish(value: Any) -> Any:
    """Runs a coroutine on a loop of its own. Any other value is returned as it is."""
    if type(value) is not CoroutineType:
        return value
    awaiter = Awaiter()
    try:
        return awaiter.run(value)
    finally:
        awaiter.close()


def call(function: Callable[..., Any], /, *args: Any) -> Any:
    """For the items of a chunk. Journals hold pickles that name it."""
    return finish(function(*args))


def result_of(returned: Any) -> Any:
    return finish(returned) if type(returned) is CoroutineType else returned
