"""Names the item that an error is about, and gives its job params.

The input may be gone by then, so each job has a label from its submit until its result is taken. A
label is small, however large the item.
"""

import os
import pickle
import re
from collections.abc import Callable
from contextlib import suppress
from numbers import Number
from typing import Any, NamedTuple

import msgspec

from sexton.client.errors import RemoteTraceback
from sexton.model.groups import encode_params
from sexton.model.tasks import Call, Task, Unsendable
from sexton.wire.values import ATOMS
from sexton.worker import argument_text, chunk
from sexton.worker.argument_text import Outline

Arguments = tuple[Any, ...]
# Objects whose pickle takes no more than this are kept, so that their own repr can be shown.
# A class of the script travels with its instances, and a small one takes about half of it.
_SMALL_BYTES = 2048
_MAX_PARAM_CHARACTERS = 1000
_AS_THEIR_TEXT = frozenset({bool, int, float, str})

ItemLabel = Arguments | Outline


class ChunkLabel(NamedTuple):
    """The first and the last of a chunk's items that are in question."""

    places: tuple[int, int]
    labels: list[ItemLabel]


class RangeLabel(NamedTuple):
    """For items of a range that have ended alike, and share one job."""

    pickles: list[bytes]  # of all that range's arguments
    start: int  # the index of its first item

    def of_item(self, index: int) -> Arguments:
        args: Arguments = pickle.loads(self.pickles[index - self.start])[0]
        return args


Label = ItemLabel | ChunkLabel | RangeLabel


def _is_small(task: Task | None, items: int) -> bool:
    return task is None or (
        type(task) is Call
        and type(task.arguments) is bytes
        and len(task.arguments) <= _SMALL_BYTES * items
        and not task.shared
    )


def of_item(args: Arguments, task: Task | None, items: int = 1) -> ItemLabel:
    """`task` is the pickle of its job, if there is one, and has so many `items`."""
    is_small = _is_small(task, items)
    if is_small and ATOMS.issuperset(map(type, args)):
        return args
    return argument_text.take(args, keep_objects=is_small)


def of_chunk(
    items: chunk.Chunk, task: Task | None, can_pickle: Callable[[Arguments], bool]
) -> ChunkLabel:
    first, last = 0, len(items) - 1
    if type(task) is Unsendable:
        bad = next((at for at, each in enumerate(items) if not can_pickle(each)), None)
        if bad is not None:
            first = last = bad
    return ChunkLabel((first, last), [of_item(items[at], task, len(items)) for at in (first, last)])


def params(args: Arguments) -> bytes:
    return encode_params({str(place): _param(each) for place, each in enumerate(args, 1)})


def params_of_all(items: chunk.Columns) -> list[bytes]:
    """The same as `params` of each, but quicker for numbers and short texts."""
    columns = items.columns
    if all(_AS_THEIR_TEXT.issuperset(map(type, each)) for each in columns):
        with suppress(ValueError):  # a text is not UTF-8, or a number is too long
            texts = [list(map(str, each)) for each in columns]
            if all(max(map(len, each)) <= _MAX_PARAM_CHARACTERS for each in texts):
                form = b"{%s}" % b",".join(b'"%d":%%s' % (at + 1) for at in range(len(texts)))
                quoted = (map(msgspec.json.encode, each) for each in texts)
                return list(map(form.__mod__, zip(*quoted, strict=True)))
    return list(map(params, items))


def _param(value: object) -> str:
    with suppress(Exception):  # the methods of its class may raise
        if isinstance(value, str | Number | os.PathLike):
            text = os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
            if len(text) <= _MAX_PARAM_CHARACTERS:
                return text
    return argument_text.show(argument_text.take((value,), keep_objects=False))


def _show(label: ItemLabel) -> str:
    pieces = argument_text.take(label, keep_objects=True) if isinstance(label, tuple) else label
    return argument_text.show(pieces)


def name_item(error: BaseException, function: str, index: int, arguments: str) -> None:
    """Adds a note, which leaves the exception's type, args and str as they are."""
    chunk.add_note(error, f"In item {index} of the map: {function}({arguments})")


def name_job(error: BaseException, function: str, start: int, label: Label) -> None:
    """For an error of the whole job whose first item has the index `start`."""
    if isinstance(label, RangeLabel):
        name_item(error, function, start, _show(label.of_item(start)))
    elif not isinstance(label, ChunkLabel):
        name_item(error, function, start, _show(label))
    elif known := chunk.take_note(error) or _from_traceback(error):
        name_item(error, function, start + known[0], known[1])
    elif label.places[0] == label.places[1]:
        name_item(error, function, start + label.places[0], _show(label.labels[0]))
    else:
        first, last = (start + place for place in label.places)
        calls = " to ".join(f"{function}({_show(each)})" for each in label.labels)
        chunk.add_note(error, f"In the chunk of items {first} to {last} of the map: {calls}")


def _from_traceback(error: BaseException) -> tuple[int, str] | None:
    cause = error.__cause__
    found = re.findall(chunk.NOTE_PATTERN, str(cause)) if isinstance(cause, RemoteTraceback) else []
    return (int(found[-1][0]), found[-1][1]) if found else None
