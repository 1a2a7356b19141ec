"""Names the item of a `map` that an error is about.

The input may be gone by then, so each job has a label from its submit until its result is taken.
A label is small, however large the item.
"""

import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from sexton.client.errors import RemoteTraceback
from sexton.model.tasks import Call, Task, Unsendable
from sexton.wire.values import ATOMS
from sexton.worker import argument_text, chunk
from sexton.worker.argument_text import Outline

Arguments = tuple[Any, ...]
# Objects whose pickle takes no more than this are kept, so that their own repr can be shown.
_SMALL_BYTES = 1024

Label = Arguments | Outline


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
