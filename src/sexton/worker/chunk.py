"""What `map` runs when its `chunksize` is more than 1."""

from collections.abc import Callable
from typing import Any


def run(function: Callable[..., Any], chunk: tuple[tuple[Any, ...], ...]) -> list[Any]:
    return [function(*args) for args in chunk]
