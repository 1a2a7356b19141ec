"""What a stand-in from `Pool.share` unpickles as: its value, from the node's one copy."""

from collections.abc import Callable
from typing import Any

loader: Callable[[bytes | tuple[str, int]], Any] | None = None  # set in a worker


def load(name: str, size: int) -> Any:
    if loader is None:
        raise TypeError("a shared value can be unpickled only in a job of its pool")
    return loader((name, size))
