"""The jobs of one map, from their submit until their results are taken.

One thread at a time submits, and one takes. `changed` is notified of all that either waits for.
Jobs notify it while they hold their own locks, so whoever holds it must not take one of those.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from msgspec import structs

from sexton.client.job import Job
from sexton.client.job_range import JobRange
from sexton.client.map import labels
from sexton.client.map.labels import Arguments, Label
from sexton.client.map.plan import MapPlan, Runner
from sexton.client.runner import ConnectedRunner
from sexton.model.jobs import Options
from sexton.model.tasks import Task, Unsendable
from sexton.worker.chunk import Chunk, ItemsFailed

# A job, the index of its first item, how many items it was given, and its label.
Part = tuple[Job[Any], int, int, Label]
# A nested pool's list of waiters overrides `append`, and expects each to have an event.
_append: Callable[[list[Any], Any], None] = list.append


class _UnsendableChunk(Exception):
    pass


class _PartWaiter:
    """A job calls it as it ends. A callback would be late while one of the user's blocks."""

    __slots__ = ("_about", "_on_end")

    def __init__(self, on_end: Callable[[Part], None], part: Part) -> None:
        self._on_end = on_end
        self._about = part[1:]  # with the job, it would make a cycle that keeps the result

    def add_result(self, job: Job[Any]) -> None:
        self._on_end((job, *self._about))

    add_exception = add_cancelled = add_result


class MapParts:
    def __init__(
        self,
        runner: Runner,
        name: str,
        function: object,
        given: Options,
        files: tuple[bytes, ...],
        plan: MapPlan,
    ) -> None:
        """`function` is what the runner's method of that name returned."""
        self.runner, self.name, self.given, self.plan = runner, name, given, plan
        self.changed = threading.Condition()
        self.by_start: dict[int, Part] = {}
        self.ranges: dict[int, JobRange] = {}  # by their starts, while some item is in no part
        self.listeners: list[deque[Part]] = []  # each gets every part as it ends
        self.total: int | None = None  # of the items, once the input has ended
        self.failure: BaseException | None = None  # to raise after the last result
        self.is_cut_short = False  # some items will never be submitted
        self.is_abandoned = False
        self.task: Task | None = None  # the pickle of the job that is being submitted
        self._call = runner.call
        self.function = function
        self._files = files
        self._keeps_params = runner.keeps_params
        self._no_keywords: dict[str, Any] = {}
        self._splits = False

    def _submit(self, args: Arguments, start: int, key_suffix: str, params: bytes) -> Job[Any]:
        """The one place where a map submits a job. `start` is the index of its first item."""
        given = self.given
        if given.key is not None and not given.cache:
            given = structs.replace(given, key=f"{given.key}/{start}{key_suffix}")
        what = self.name, self.function, args, self._no_keywords, given, self._files
        return self._call(*what, self._on_pickled, params)

    def _on_pickled(self, task: Task) -> None:
        if self._splits and type(task) is Unsendable:
            raise _UnsendableChunk
        self.task = task

    def may_form_ranges(self) -> bool:
        runner = self.runner
        return isinstance(runner, ConnectedRunner) and runner.may_call_range(
            self.function, self.given, self._files
        )

    def single_out(self) -> None:
        """Gives the first item that is still in a range a part of its own."""
        for calls in list(self.ranges.values())[:1]:
            assert isinstance(self.runner, ConnectedRunner)
            self.runner.connection.single_out(calls)

    def pin_context(self) -> None:
        """The caller is about to go on, and what it changes must not reach the later jobs."""
        self._call = self.runner.pinned().call

    def add_item(self, args: Arguments, start: int) -> None:
        job = self._submit(args, start, "", labels.params(args) if self._keeps_params else b"")
        self.add((job, start, 1, labels.of_item(args, self.task)))

    def add_chunk(self, items: Chunk, start: int, *more: object) -> int:
        """`more` are further arguments for the job. Returns how many jobs it took."""
        self._splits = self.plan.keeps_items_apart and len(items) > 1
        with suppress(_UnsendableChunk):
            self._add_chunk(items, start, self.plan.chunksize, more)
            return 1
        self._splits = False
        for at, item in enumerate(items, start):  # so that only the item at fault fails
            self._add_chunk((item,), at, 1, more)
        return len(items)

    def _add_chunk(self, items: Chunk, start: int, size: int | str, more: Arguments) -> None:
        job = self._submit((items, *more), start, f"+{size}", b"")
        label = labels.of_chunk(items, self.task, self.runner.can_pickle)
        self.add((job, start, len(items), label))

    def add(self, part: Part) -> None:
        job = part[0]
        self.by_start[part[1]] = part
        if self.is_abandoned:  # just now, on another thread
            job._stop("withdraw")
        if self.listeners:
            with job._condition:
                if job._is_over():
                    self._on_end(part)
                else:
                    _append(job._waiters, _PartWaiter(self._on_end, part))

    def _on_end(self, part: Part) -> None:
        with self.changed:
            for ended in self.listeners:
                ended.append(part)
            self.changed.notify_all()

    def listen(self) -> deque[Part]:
        self.listeners.append(ended := deque[Part]())
        return ended

    def end_input(self, total: int, failure: BaseException | None = None) -> None:
        with self.changed:
            self.total = total
            self.failure = self.failure or failure
            self.changed.notify_all()

    def cut_short(self, why: BaseException) -> None:
        with self.changed:
            self.is_cut_short = True
            self.failure = self.failure or why
            self.changed.notify_all()

    def abandon(self) -> None:
        """Nobody wants the rest, so jobs that have not begun are cancelled."""
        self.is_abandoned = True
        parts = list(self.by_start.values())
        self.by_start.clear()
        for calls in reversed(list(self.ranges.values())):
            calls.withdraw()
        for job, *_ in parts:
            job._stop("withdraw")


def outcomes_of(job: Job[Any], plan: MapPlan) -> tuple[list[Any], float] | None:
    """Of a chunk that keeps its items apart and has ended, with its time. None if it has none."""
    try:
        error = job.exception()
    except CancelledError:
        return None
    if isinstance(error, ItemsFailed):
        return error.outcomes, error.wall_s
    if error is not None:
        return None
    return job.result() if plan.chunksize == "auto" else (job.result(), 0.0)
