"""Two things that joblib does not tell a backend. Its other backends work as before.

One is when a `parallel_config` block begins and ends. The other is whether the user chose
`mmap_mode`, or it is joblib's default.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from joblib import parallel


class DefaultMode(str):
    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def install() -> None:
    default = parallel.default_parallel_config["mmap_mode"]
    if isinstance(default.default_value, DefaultMode):
        return
    object.__setattr__(default, "default_value", DefaultMode(default.default_value))
    block = parallel.parallel_config
    begin, end = block.__init__, block.unregister

    @wraps(begin)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        begin(self, *args, **kwargs)
        if hold := getattr(self.parallel_config["backend"], "_hold_sexton_workers", None):
            self._release_sexton_workers = hold()

    @wraps(end)
    def unregister(self: Any) -> None:
        end(self)
        release: Callable[[], None] | None = vars(self).pop("_release_sexton_workers", None)
        if release:
            release()

    block.__init__, block.unregister = __init__, unregister
