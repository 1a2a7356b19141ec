"""What `map` runs when a job is a chunk of several items.

`run` ends at the first exception. Only its loop knows which call raised. It says so in a note, as
that reaches the client in the traceback's text even if the exception's pickle leaves it out.

`run_each` and `run_for` give each item an outcome of its own, which is pickled apart from the rest.
"""

import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sexton.script.reducers import Reduced
from sexton.wire import values
from sexton.worker import argument_text
from sexton.worker.cancelled import Cancelled

_NUMBER_BYTES = 40
_SHORT_BYTES = 1000


class Columns:
    """The arguments of several calls, as a list for each place. That pickles much faster."""

    def __init__(self, columns: list[list[Any]]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 0

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return zip(*self.columns, strict=True)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(each[index] for each in self.columns)

    def bytes_if_small(self) -> int | None:
        """About how much memory it takes. None unless it has only numbers and short texts."""
        total = 0
        for column in self.columns:
            if (kinds := set(map(type, column))) <= values.NUMBERS:
                total += _NUMBER_BYTES * len(column)
            elif (
                kinds <= values.ATOMS and max(sizes := [*map(sys.getsizeof, column)]) < _SHORT_BYTES
            ):
                total += sum(sizes)
            else:
                return None
        return total

    def part(self, start: int, stop: int | None = None) -> "Columns":
        return Columns([each[start:stop] for each in self.columns])


Chunk = tuple[tuple[Any, ...], ...] | Columns

_NOTE = "Raised by call {} of its chunk, with the arguments ({})"
NOTE_PATTERN = r"Raised by call (\d+) of its chunk, with the arguments \((.*)\)"


class Failed(NamedTuple):
    """Stands in a chunk's outcomes for an item that has no result."""

    error: BaseException | None  # or None, if `problem` says what went wrong
    problem: str
    traceback: str
    arguments: str  # as text, or empty if they are not known
    is_unpicklable: bool = False


class ItemsFailed(Exception):
    """Fails a chunk's job, so that its retries and its key act as usual, and carries the rest."""

    def __init__(self, outcomes: list[Any], failed: int, wall_s: float) -> None:
        super().__init__(outcomes, failed, wall_s)
        self.outcomes, self.failed, self.wall_s = outcomes, failed, wall_s

    def __str__(self) -> str:
        return f"{self.failed:,} of the chunk's {len(self.outcomes):,} items failed"


def run(function: Callable[..., Any], chunk: Chunk) -> list[Any]:
    results: list[Any] = []
    try:
        for args in chunk:
            results.append(function(*args))
    except BaseException as error:
        add_note(error, _NOTE.format(len(results), _show(chunk[len(results)])))
        raise
    return results


def run_each(function: Callable[..., Any], pack: "Packer", chunk: Chunk) -> list[Any]:
    """If all goes well it returns what `run` does, so either may find the other's job by a key."""
    return run_for(function, pack, chunk, math.inf)[0]


def run_for(
    function: Callable[..., Any], pack: "Packer", chunk: Chunk, limit_s: float
) -> tuple[list[Any], float]:
    """Begins no more items after `limit_s`. Returns the outcomes so far, and the time taken."""
    outcomes: list[Any] = []
    failed, pid, began = 0, os.getpid(), time.monotonic()
    deadline, now, atoms = began + limit_s, time.monotonic, values.ATOMS
    is_single = type(chunk) is Columns and len(chunk.columns) == 1  # a call without * is quicker
    for item in chunk.columns[0] if is_single else chunk:  # type: ignore[union-attr]
        try:
            outcome = function(item) if is_single else function(*item)
        except BaseException as error:
            if isinstance(error, Cancelled) or os.getpid() != pid or pack.ends_the_chunk(error):
                raise
            outcome, failed = pack.error(error, chunk[len(outcomes)]), failed + 1
        else:
            if type(outcome) not in atoms:
                outcome = pack.result(outcome, chunk[len(outcomes)])
                failed += type(outcome) is Failed
        outcomes.append(outcome)
        if now() > deadline:
            break
    if failed:
        raise ItemsFailed(outcomes, failed, time.monotonic() - began)
    return outcomes, time.monotonic() - began


class Packer:
    """Makes an item's outcome. This one is for an inline pool, which pickles nothing."""

    def ends_the_chunk(self, error: BaseException) -> bool:
        return isinstance(error, KeyboardInterrupt) or type(error).__name__ == "BdbQuit"

    def result(self, value: object, args: tuple[Any, ...]) -> object:
        return value

    def error(self, error: BaseException, args: tuple[Any, ...]) -> object:
        return Failed(error, "", "", _show(args))


class PicklingPacker(Packer):
    """An outcome that cannot be pickled, or unpickled, fails only its own item."""

    def ends_the_chunk(self, error: BaseException) -> bool:
        return False

    def result(self, value: object, args: tuple[Any, ...]) -> object:
        if type(value) is tuple and values.ATOMS.issuperset(map(type, value)):
            return value
        try:
            return Reduced(load_result, (self._pickle(value),))
        except Exception as error:
            problem = f"its result could not be pickled: {error!r}"
            return Failed(None, problem, "", _show(args), is_unpicklable=True)

    def error(self, error: BaseException, args: tuple[Any, ...]) -> object:
        from sexton.worker.outcomes import describe

        trace, shown = describe(error), _show(args)
        try:
            return Reduced(load_error, (self._pickle(error), trace, shown))
        except Exception as cause:
            problem = f"its exception, a {type(error).__name__}, could not be pickled: {cause!r}"
            return Failed(None, problem, trace, shown, is_unpicklable=True)

    def _pickle(self, value: object) -> bytes:
        from sexton.worker.outcomes import pickle_in_band  # which a client has no use for

        return pickle_in_band(value)


def load_result(pickled: bytes) -> Any:
    """Journals hold pickles that name this function and the next."""
    try:
        return values.load(pickled, "", values.KEEP_OWN_CLASSES)
    except Exception as error:
        return Failed(None, f"its result could not be unpickled: {error!r}", "", "")


def load_error(pickled: bytes, trace: str, arguments: str) -> Failed:
    try:
        return Failed(values.load(pickled, "", values.KEEP_OWN_CLASSES), "", trace, arguments)
    except Exception as error:
        return Failed(None, f"its exception could not be unpickled: {error!r}", trace, arguments)


def _show(args: tuple[Any, ...]) -> str:
    return argument_text.show(argument_text.take(args, keep_objects=True))


def take_note(error: BaseException) -> tuple[int, str] | None:
    """The call's place in its chunk, and its arguments as text. The note is removed."""
    notes = _notes(error)
    if notes and (found := re.fullmatch(NOTE_PATTERN, str(notes[-1]))):
        notes.pop()
        return int(found[1]), found[2]
    return None


def add_note(error: BaseException, text: str) -> None:
    """Unlike the exception's own method, this works if it is a frozen dataclass."""
    vars(error)["__notes__"] = [*_notes(error), text]


def _notes(error: BaseException) -> list[Any]:
    notes = vars(error).get("__notes__", [])
    return notes if isinstance(notes, list) else [notes]
