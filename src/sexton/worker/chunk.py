"""What `map` runs when its `chunksize` is more than 1.

Only this loop knows which call of a chunk raised. It says so in a note, as that reaches the client
in the traceback's text even if the exception's pickle leaves it out.
"""

import re
from collections.abc import Callable
from typing import Any

from sexton.worker import argument_text

_NOTE = "Raised by call {} of its chunk, with the arguments ({})"
NOTE_PATTERN = r"Raised by call (\d+) of its chunk, with the arguments \((.*)\)"


def run(function: Callable[..., Any], chunk: tuple[tuple[Any, ...], ...]) -> list[Any]:
    results: list[Any] = []
    try:
        for args in chunk:
            results.append(function(*args))
    except BaseException as error:
        shown = argument_text.show(argument_text.take(chunk[len(results)], keep_objects=True))
        add_note(error, _NOTE.format(len(results), shown))
        raise
    return results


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
