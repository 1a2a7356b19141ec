"""`Executor.map`: results in order, chunks, one deadline, and a bound on reading ahead.

An error names the item that it is about. The input may be gone by then, so each job has a label
from its submit until its result is taken. A label is small, however large the item.
"""

import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from itertools import count, islice
from typing import Any, NamedTuple

from msgspec import structs

from sexton.client.errors import RemoteTraceback
from sexton.client.job import Job
from sexton.model.jobs import Options
from sexton.model.tasks import Call, Task, Unsendable
from sexton.wire.values import ATOMS
from sexton.worker import argument_text, chunk
from sexton.worker.argument_text import Outline

Arguments = tuple[Any, ...]
# Objects whose pickle takes no more than this are kept, so that their own repr can be shown.
# A class of the script travels with its instances, and a small one takes about half of it.
_SMALL_BYTES = 2048

Label = Arguments | Outline
SubmitItem = Callable[[Arguments], Job[Any]]


class _ChunkLabel(NamedTuple):
    """The first and the last of a chunk's items that are in question."""

    places: tuple[int, int]
    labels: list[Label]


def _label(args: Arguments, is_small: bool) -> Label:
    if is_small and ATOMS.issuperset(map(type, args)):
        return args
    return argument_text.take(args, keep_objects=is_small)


def _show(label: Label) -> str:
    pieces = argument_text.take(label, keep_objects=True) if isinstance(label, tuple) else label
    return argument_text.show(pieces)


class Labels:
    def __init__(self, name: str, chunksize: int, can_pickle: Callable[[Arguments], bool]) -> None:
        self.chunksize = chunksize
        self._name = name
        self._can_pickle = can_pickle
        self._labels: deque[Label | _ChunkLabel] = deque()
        self._first = 0  # the index of the first job's first item
        self._task: Task | None = None

    def note_task(self, task: Task) -> None:
        """Takes the pickle of the item that `add` gets next."""
        self._task = task

    def add(self, args: Arguments) -> None:
        task, self._task = self._task, None
        is_small = task is None or (
            type(task) is Call
            and type(task.arguments) is bytes
            and len(task.arguments) <= _SMALL_BYTES * self.chunksize
            and not task.shared
        )
        if self.chunksize == 1:
            self._labels.append(_label(args, is_small))
            return
        items = args[0]
        first, last = 0, len(items) - 1
        if type(task) is Unsendable:
            bad = next((at for at, each in enumerate(items) if not self._can_pickle(each)), None)
            if bad is not None:
                first = last = bad
        labels = [_label(items[place], is_small) for place in (first, last)]
        self._labels.append(_ChunkLabel((first, last), labels))

    def drop_first(self) -> None:
        self._labels.popleft()
        self._first += self.chunksize

    def name_first(self, error: BaseException) -> None:
        """Adds a note, which leaves the exception's type, args and str as they are."""
        label = self._labels[0]
        if not isinstance(label, _ChunkLabel):
            note = self._one(0, _show(label))
        elif known := chunk.take_note(error) or _from_traceback(error):
            note = self._one(*known)
        elif label.places[0] == label.places[1]:
            note = self._one(label.places[0], _show(label.labels[0]))
        else:
            first, last = (self._first + place for place in label.places)
            calls = " to ".join(f"{self._name}({_show(each)})" for each in label.labels)
            note = f"In the chunk of items {first} to {last} of the map: {calls}"
        chunk.add_note(error, note)

    def _one(self, place: int, arguments: str) -> str:
        return f"In item {self._first + place} of the map: {self._name}({arguments})"


def _from_traceback(error: BaseException) -> tuple[int, str] | None:
    cause = error.__cause__
    found = re.findall(chunk.NOTE_PATTERN, str(cause)) if isinstance(cause, RemoteTraceback) else []
    return (int(found[-1][0]), found[-1][1]) if found else None


def check(chunksize: int, buffersize: int | None) -> None:
    if chunksize < 1:
        raise ValueError("chunksize must be >= 1.")
    if buffersize is not None and not isinstance(buffersize, int):
        raise TypeError("buffersize must be an integer or None")
    if buffersize is not None and buffersize < 1:
        raise ValueError("buffersize must be None or > 0")


def chunks(items: Iterator[Arguments], size: int) -> Iterator[Arguments]:
    while some := tuple(islice(items, size)):
        yield (some,)


def keyed(submit: Callable[..., Job[Any]], options: Options, chunksize: int) -> SubmitItem:
    """Each job's key names its place in the input."""
    size = f"+{chunksize}" if chunksize > 1 else ""
    keys = (f"{options.key}/{start}{size}" for start in count(0, chunksize))
    return lambda item: submit(item, given=structs.replace(options, key=next(keys)))


def results(
    submit: SubmitItem,
    items: Iterator[Arguments],
    timeout: float | None,
    buffersize: int | None,
    labels: Labels,
) -> Iterator[Any]:
    deadline = None if timeout is None else time.monotonic() + timeout
    jobs: deque[Job[Any]] = deque()

    def submit_more(limit: int | None) -> None:
        for item in islice(items, limit):
            jobs.append(submit(item))
            labels.add(item)

    submit_more(buffersize)
    if not buffersize:
        items = iter(())  # `zip` would hold on to an item

    # Apart, so that the submitting above is done before the first result is asked for.
    def collect() -> Iterator[Any]:
        try:
            while jobs:
                left_s = None if deadline is None else deadline - time.monotonic()
                try:
                    failure = jobs[0].exception(left_s)
                except (TimeoutError, CancelledError) as error:
                    labels.name_first(error)
                    raise
                if failure is not None:
                    labels.name_first(failure)
                    del failure  # the traceback would hold this frame, which holds the exception
                labels.drop_first()
                if buffersize:
                    submit_more(1)
                if labels.chunksize > 1:
                    yield from jobs.popleft().result()
                else:
                    yield jobs.popleft().result()
        finally:
            for job in jobs:
                job._stop("withdraw")
            jobs.clear()

    return collect()
