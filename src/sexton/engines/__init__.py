"""Engines allocate machines, start an agent on each, and know when they are gone.

To add one, publish a class with the `Engine` protocol under the entry point group `sexton.engines`.
It is made with no arguments, in a process of its own, and its methods may block and raise.
For a batch scheduler, extend `BatchEngine`.
"""

from importlib import import_module
from typing import Protocol, cast

from sexton.engines.batch import BatchEngine
from sexton.engines.errors import EngineError
from sexton.model.pilots import Allocation, AllocationStatus

__all__ = [
    "Allocation",
    "AllocationStatus",
    "BatchEngine",
    "Engine",
    "EngineError",
    "Sighting",
    "load",
    "names",
]

Sighting = AllocationStatus  # its name in 0.1.0

_BUILT_IN = ("gridengine", "here", "local", "ray", "slurm", "ssh")
_GROUP = "sexton.engines"


class Engine(Protocol):
    # The shortest and the longest time between polls. It grows while nothing happens.
    fastest_s: float
    slowest_s: float

    def submit(self, allocation: Allocation) -> str:
        """Returns the engine's id for it.

        Each node is to run `[*request.command, RANK, TICKET]`, with its output appended to `log`.
        Both files are in the allocation's directory. The ticket is secret. If the node cannot read
        it, give "-" and send it on stdin; the agent then ends when stdin does.
        """

    def poll(self, prefix: str, allocations: list[Allocation]) -> dict[str, AllocationStatus]:
        """By name, all that the engine has whose names begin so. One that is left out is gone."""

    def cancel(self, allocations: list[Allocation]) -> None:
        """Gives them back. None has an agent that still answers."""

    def kill(self, allocations: list[Allocation]) -> None:
        """Ends them at once. SIGUSR2 makes a node's command do so, and leave nothing behind."""


def names() -> list[str]:
    from importlib.metadata import entry_points

    return sorted({*_BUILT_IN, *entry_points(group=_GROUP).names})


def is_known(name: str) -> bool:
    return name in _BUILT_IN or name in names()


def load(name: str) -> Engine:
    if name in _BUILT_IN:
        return cast(Engine, getattr(import_module(f"sexton.engines.{name}"), name.capitalize())())
    from importlib.metadata import entry_points

    for entry in entry_points(group=_GROUP, name=name):
        return cast(Engine, entry.load()())
    raise EngineError(f"there is no engine {name!r}; there are {', '.join(names())}")
