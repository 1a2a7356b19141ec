"""A short text for a call's arguments, for the case that it fails.

It is made in two steps. `take` is quick, runs no `__repr__`, and holds on to little. It copies what
it needs of containers, so changes to them after the submit do not show. `show` makes the text.
"""

from collections.abc import Iterable
from itertools import islice, repeat
from typing import Any

from sexton.model.units import printable

# Text as it is to appear, and values that wait for their repr, each in a tuple of its own.
Outline = list[str | tuple[object]]

_MAX_PIECES = 48
_MAX_ITEMS = 6  # of one container
_MAX_VALUE_CHARACTERS = 100
_MAX_CHARACTERS = 300
_NUMBERS = frozenset({type(None), bool, float, complex})
_BRACKETS = {list: "[]", tuple: "()", dict: "{}", set: "{}", frozenset: "{}"}
_CONTAINERS = tuple(_BRACKETS)


def take(args: tuple[Any, ...], *, keep_objects: bool) -> Outline:
    """Without `keep_objects`, an object of a kind that is not known here shows only its type."""
    pieces: Outline = []
    try:
        _add_items(pieces, zip(repeat(""), args), keep_objects)
    except Exception:  # a subclass's own methods may raise
        pieces.append("...")
    return pieces


def _add_items(pieces: Outline, items: Iterable[tuple[Any, Any]], keep: bool) -> None:
    """Each value comes with its name, or with its key in a tuple."""
    for index, (label, value) in enumerate(islice(items, _MAX_ITEMS + 1)):
        if index:
            pieces.append(", ")
        if index == _MAX_ITEMS or len(pieces) > _MAX_PIECES:
            pieces.append("...")
            return
        if type(label) is tuple:
            _add(pieces, label[0], keep)
            pieces.append(": ")
        elif label:
            pieces.append(f"{label}=")
        _add(pieces, value, keep)


def _add(pieces: Outline, value: Any, keep: bool) -> None:
    kind = type(value)
    if kind in _NUMBERS:
        pieces.append((value,))
    elif kind is int:
        bits = value.bit_length()
        pieces.append((value,) if bits < 1000 else f"<int of {bits:,} bits>")
    elif kind in (str, bytes, bytearray):
        ends = _MAX_VALUE_CHARACTERS
        pieces.append((value[:ends] + value[max(ends, len(value) - ends) :],))
    elif (fields := _fields(kind)) is not None:
        pieces.append(f"{kind.__name__}(")
        _add_items(pieces, ((name, getattr(value, name)) for name in fields), keep)
        pieces.append(")")
    elif issubclass(kind, _CONTAINERS):
        opening, closing = _BRACKETS.get(kind) or (f"{kind.__name__}(", ")")
        pieces.append(opening)
        is_dict = issubclass(kind, dict)
        items = zip(zip(value), value.values(), strict=False) if is_dict else zip(repeat(""), value)
        _add_items(pieces, items, keep)
        pieces.append(closing)
    elif keep:
        pieces.append((value,))
    else:
        shape = value.shape if hasattr(kind, "shape") else None
        size = f" of shape {tuple(shape)}" if isinstance(shape, tuple) else ""
        pieces.append(f"<{kind.__name__}{size}>")


def _fields(kind: type) -> Iterable[str] | None:
    """Of a named tuple, or of a dataclass that has no `__repr__` of its own."""
    if issubclass(kind, tuple):
        return getattr(kind, "_fields", None)
    if hasattr(kind, "__dataclass_fields__") and hasattr(kind.__repr__, "__wrapped__"):
        return [name for name, field in kind.__dataclass_fields__.items() if field.repr]
    return None


def show(pieces: Outline) -> str:
    """One line that is safe for a terminal."""
    text = "".join(each if isinstance(each, str) else _repr(each[0]) for each in pieces)
    return _shorten(printable(text), _MAX_CHARACTERS)


def _repr(value: object) -> str:
    try:
        text = _shorten(repr(value), _MAX_VALUE_CHARACTERS)
    except Exception:
        return f"<{type(value).__name__}>"
    return " ".join(line.strip() for line in text.split("\n"))


def _shorten(text: str, limit: int) -> str:
    half = limit // 2 - 2
    return text if len(text) <= limit else f"{text[:half]}...{text[-half:]}"
