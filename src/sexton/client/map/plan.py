"""The arguments of a map, checked, and the function that its jobs run."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from operator import index
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from sexton.client.runner import ConnectedRunner
from sexton.model.jobs import Options
from sexton.worker import chunk, coroutines

if TYPE_CHECKING:
    from sexton.client.inline import InlineRunner

Runner: TypeAlias = "ConnectedRunner | InlineRunner"

# They apply to a job, and would mean something else for chunks whose sizes vary from run to run.
_PER_JOB = ("key", "timeout_s", "retries", "max_fails", "after_each", "stdout", "stderr", "cache")


def is_importing() -> bool:
    """If so, another thread that pickles an object of that module would wait for this one."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _checked_size(chunksize: Any) -> int:
    expected = f'chunksize is {chunksize!r}, but must be a whole number or "auto"'
    if isinstance(chunksize, str):
        raise ValueError(expected)
    try:
        size = 1 if chunksize == 1 else index(chunksize)
    except TypeError:
        raise TypeError(expected) from None
    if size < 1:
        raise ValueError("chunksize must be >= 1.")
    return size


class MapPlan(NamedTuple):
    timeout_s: float | None
    chunksize: int | Literal["auto"]
    buffersize: int | None
    ordered: bool
    return_exceptions: bool
    progress: bool

    def checked(self, runner: Runner, given: Options) -> "MapPlan":
        size = self.chunksize
        if size != "auto":
            size = _checked_size(size)
        elif (
            not isinstance(runner, ConnectedRunner)
            or any(getattr(given, name) not in (None, 0) for name in _PER_JOB)
            or given.nodes > 1
            or is_importing()
        ):
            size = 1
        if self.buffersize is not None and not isinstance(self.buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if self.buffersize is not None and self.buffersize < 1:
            raise ValueError("buffersize must be None or > 0")
        for name in ("ordered", "return_exceptions", "progress"):
            if (value := getattr(self, name)) not in (True, False):
                raise TypeError(f"{name} is {value!r}, but must be True or False")
        return self._replace(chunksize=size)

    @property
    def keeps_items_apart(self) -> bool:
        """Whether its jobs are chunks in which each item has an outcome of its own."""
        return self.chunksize == "auto" or (self.return_exceptions and self.chunksize != 1)

    def job_function(self, fn: Callable[..., Any], runner: Runner) -> Callable[..., Any]:
        if self.chunksize != 1 and inspect.iscoroutinefunction(fn):
            fn = partial(coroutines.call, fn)
        if not self.keeps_items_apart:
            return fn if self.chunksize == 1 else partial(chunk.run, fn)
        if not isinstance(runner, ConnectedRunner):
            return partial(chunk.run_each, fn, chunk.Packer())
        pack = chunk.PicklingPacker()
        return partial(chunk.run_for if self.chunksize == "auto" else chunk.run_each, fn, pack)
