"""Starts a map, and yields what its jobs return."""

import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError
from concurrent.futures._base import FINISHED
from functools import partial
from typing import TYPE_CHECKING, Any

from sexton.client.errors import JobError, PicklingFailed
from sexton.client.job import Job
from sexton.client.map import labels, ranges
from sexton.client.map.labels import RangeLabel
from sexton.client.map.parts import MapParts, Part, outcomes_of
from sexton.client.map.plan import is_importing
from sexton.client.map.source import (
    BulkSource,
    Input,
    ItemSink,
    Source,
    is_built_in,
    is_in_memory,
    length,
)
from sexton.client.results import with_traceback
from sexton.client.runner import ConnectedRunner
from sexton.model.jobs import MAX_RANGE
from sexton.worker.chunk import Failed

if TYPE_CHECKING:
    from sexton.client.map.auto import Chunker
    from sexton.client.map.progress import MapProgress


def start(parts: MapParts, iterables: tuple[Iterable[Any], ...]) -> Iterator[Any]:
    """It is no generator itself, as the jobs must run even if no result is ever asked for."""
    run = _Map(parts)
    try:
        run.begin(iterables)
    except BaseException as error:
        run.end(is_stopped=not isinstance(error, Exception))
        raise
    results = run.results()
    if run.has_threads:
        weakref.finalize(results, run.on_dropped)
    return results


class _Map:
    def __init__(self, parts: MapParts) -> None:
        self.has_threads = False
        self._parts, self._plan, self._runner = parts, parts.plan, parts.runner
        timeout_s = parts.plan.timeout_s
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._ended = None if parts.plan.ordered else parts.listen()
        self._pid = os.getpid()
        self._source: Source | None = None
        self._input: Input | None = None
        self._chunker: Chunker | None = None
        self._progress: MapProgress | None = None
        self._taken = 0  # of the items
        self._error: BaseException | None = None  # to raise after the results that are in hand

    def begin(self, iterables: tuple[Iterable[Any], ...]) -> None:
        parts, plan = self._parts, self._plan
        items = zip(*iterables, strict=False)
        streamed = [at for at, each in enumerate(iterables) if not is_in_memory(each)]
        if plan.progress:
            from sexton.client.map.progress import MapProgress

            self._progress, self.has_threads = MapProgress(parts, length(iterables)), True
        is_bulk = not plan.buffersize and iterables and all(map(is_built_in, iterables))
        if is_bulk and (bulk := self._bulk_source(iterables)):
            self._input = bulk
            bulk.read(None)
            return
        sink: ItemSink = parts.add_item if plan.chunksize == 1 else parts.add_chunk
        if plan.chunksize == "auto":
            sink = self._start_chunker(length(iterables), streamed).add
        self._input = self._source = Source(items, parts, sink)
        del items
        if streamed:
            self._start_reader(self._source)
        self._input.read(plan.buffersize)

    def _bulk_source(self, iterables: tuple[Iterable[Any], ...]) -> BulkSource | None:
        parts = self._parts
        if self._plan.chunksize == "auto":
            from sexton.client.map.auto import MAX_ITEMS

            sink = self._start_chunker(length(iterables), []).add_block
            return BulkSource(iterables, parts, sink, MAX_ITEMS)
        if self._plan.chunksize == 1 and parts.may_form_ranges():
            return BulkSource(iterables, parts, partial(ranges.add_items, parts), MAX_RANGE)
        return None

    def _start_chunker(self, expected: int | None, streamed: list[int]) -> "Chunker":
        from sexton.client.map.auto import Chunker

        self._parts.pin_context()
        self._chunker, self.has_threads = Chunker(self._parts, expected, streamed), True
        if not self._runner.feeders.start(self._chunker):
            self._chunker.stop()  # it then submits each item as it comes
        return self._chunker

    def _start_reader(self, source: Source) -> None:
        from sexton.client.map.reader import Reader
        from sexton.client.map.ties import Reach

        reach, is_inline = Reach(source.items), not isinstance(self._runner, ConnectedRunner)
        if not (reach.is_bound or (is_inline and reach.uses_a_pool) or is_importing()):
            reader = Reader(source, self._parts, reach, is_inline=is_inline)
            self._input, self.has_threads = reader, True
            if not self._runner.feeders.start(reader):
                self._input = source

    def end(self, *, is_stopped: bool) -> None:
        """No more results will be taken. Unless it `is_stopped`, what has been read still runs."""
        for each in (self._input, self._chunker):
            if each and is_stopped:
                each.stop()
            if each:
                each.release()
        if self._progress:
            self._progress.close()

    def on_dropped(self) -> None:
        """The iterator is gone, or the interpreter is about to exit."""
        if self._pid != os.getpid():
            return
        if self._input:
            self._input.release()
        if self._plan.buffersize:  # nothing will ever ask for the rest
            self.end(is_stopped=False)

    def results(self) -> Iterator[Any]:
        if self._progress:
            self._progress.has_consumer = True
        plan, by_start = self._plan, self._parts.by_start
        is_plain = plan.ordered and plan.chunksize == 1 and not plan.buffersize
        try:
            while True:
                # The usual case is kept out of `_take`, whose calls would slow every map.
                while is_plain and (part := by_start.get(self._taken)):
                    job = part[0]
                    if job._state != FINISHED or job._unloaded or job._exception is not None:
                        break
                    if type(part[3]) is RangeLabel:
                        break
                    del part, job
                    self._taken += 1
                    yield by_start.pop(self._taken - 1)[0]._result
                part = job = None  # type: ignore[assignment]
                if (values := self._take()) is None:
                    return
                if len(values) == 1:
                    yield values.pop()  # so that nothing here keeps it
                else:
                    yield from values
        finally:
            self._parts.is_abandoned = True
            self.end(is_stopped=True)
            self._parts.abandon()
            self._error = None

    def _take(self) -> list[Any] | None:
        """The values of the next job, or None after the last."""
        if self._error:
            raise self._error
        if (part := self._next_part()) is None:
            return None
        job, start, size, label = part
        is_of_range = type(label) is RangeLabel
        if is_of_range and size > 1 and job.state != "done":  # each item is to get its own note
            self._parts.by_start[start + 1] = rest = job, start + 1, size - 1, label
            if self._ended is not None:
                self._ended.appendleft(rest)
            size = 1
        try:
            self._error = job.exception(self._left_s())
        except TimeoutError as error:
            labels.name_job(error, self._parts.name, start, label)
            raise
        except CancelledError as error:
            self._error = error.with_traceback(None)
        del self._parts.by_start[start]
        if self._plan.keeps_items_apart and (found := outcomes_of(job, self._plan)):
            values, self._error = found[0][:], None
            size = len(values)
            if Failed in map(type, values):
                values = self._with_errors(values, job, start)
        elif self._error is not None:
            labels.name_job(self._error, self._parts.name, start, label)
            if not self._plan.return_exceptions or self._has_broken(self._error):
                del part, job  # the traceback would hold the job, which holds the exception
                raise self._error
            values, self._error = [self._error] * size, None
        else:
            values = (
                [job.result()] if self._plan.chunksize == 1 and not is_of_range else job.result()[:]
            )
        self._taken += size
        if self._plan.buffersize and self._error is None:
            self._read_on(start, size)
        return values

    def _read_on(self, start: int, size: int) -> None:
        assert self._input
        if self._plan.chunksize == "auto":
            self._input.read(size)
        elif (start + size) % self._plan.chunksize == 0:  # a chunk may have been split
            self._input.read(1)

    def _with_errors(self, outcomes: list[Any], job: Job[Any], start: int) -> list[Any]:
        values = []
        for index, value in enumerate(outcomes, start):
            if type(value) is Failed:
                if (error := value.error) is None:
                    kind = PicklingFailed if value.is_unpicklable else JobError
                    error = kind(f"{job._title()}: {value.problem}")
                labels.name_item(error, self._parts.name, index, value.arguments or "...")
                value = with_traceback(error, value.traceback)
                if not self._plan.return_exceptions:
                    self._error = value
                    break
            values.append(value)
        return values

    def _has_broken(self, error: BaseException) -> bool:
        """A call's own pool may break too, and that is its item's failure."""
        if isinstance(error, BrokenExecutor):
            try:
                self._runner.check()
            except RuntimeError:
                return True
        return False

    def _left_s(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def _next_part(self) -> Part | None:
        parts, ended = self._parts, self._ended
        if ended is None and (part := parts.by_start.get(self._taken)):
            return part
        is_ready = self._has_next if ended is None else partial(self._has_any, ended)
        if not (is_ready() or self._wait(is_ready)):
            parts.single_out()
            late = parts.by_start.copy()
            if part := late.get(self._taken) if ended is None else next(iter(late.values()), None):
                return part  # whose own wait says what it is still doing
            if parts.ranges:
                raise TimeoutError(
                    f"item {min(parts.ranges.copy())} of the map is not yet accepted"
                )
            raise TimeoutError(f"the map is still waiting for item {self._taken} of its input")
        if ended:
            return ended.popleft()
        if ended is None and (part := parts.by_start.get(self._taken)):
            return part
        self._error, parts.failure = parts.failure, None
        if self._error is None:
            return None
        if isinstance(self._error, CancelledError):
            try:
                self._runner.check()
            except BrokenExecutor:  # which is why it was stopped
                raise
            except RuntimeError:
                pass
        raise self._error

    def _wait(self, is_ready: Callable[[], bool]) -> bool:
        assert self._input
        return self._runner.wait(partial(self._input.wait_for, is_ready), self._left_s())

    def _has_no_more(self) -> bool:
        parts = self._parts
        return (parts.is_cut_short and not parts.ranges) or self._taken == parts.total

    def _has_next(self) -> bool:
        return self._taken in self._parts.by_start or self._has_no_more()

    def _has_any(self, ended: deque[Part]) -> bool:
        return bool(ended) or (not self._parts.by_start and self._has_no_more())
