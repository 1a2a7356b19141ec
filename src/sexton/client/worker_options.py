"""The arguments of a pool that concern its workers, and their checks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from sexton.model import units
from sexton.script import source


class WorkerOptions(NamedTuple):
    """How a pool's workers are set up."""

    initializer: Callable[..., object] | None = None
    initargs: Iterable[Any] = ()
    finalizer: Callable[[], object] | None = None
    max_tasks: int | None = None
    preload: Iterable[str] | str | None = None
    import_main: bool = False

    def with_hooks(self, given: Mapping[str, Any]) -> "WorkerOptions":
        """The arguments of one initializer are not those of another."""
        hooks: dict[str, Any] = {"initargs": ()} if "initializer" in given else {}
        return self._replace(**hooks | dict(given)).checked()

    def checked(self) -> "WorkerOptions":
        for name in ("initializer", "finalizer"):
            if getattr(self, name) is not None and not callable(getattr(self, name)):
                raise TypeError(f"{name} must be a callable")
        if self.max_tasks is not None:
            if not isinstance(self.max_tasks, int):
                raise TypeError("max_tasks_per_child must be an integer")
            units.count("max_tasks_per_child", self.max_tasks, least=1, most=2**53)
        names = (self.preload,) if isinstance(self.preload, str) else tuple(self.preload or ())
        for name in names:
            if not isinstance(name, str) or not all(map(str.isidentifier, name.split("."))):
                raise ValueError(f"preload has {name!r}, but must have the names of modules")
        if self.import_main and not source.path():
            raise ValueError("import_main needs a script in a file, and this program has none")
        return self._replace(preload=names, initargs=tuple(self.initargs))
