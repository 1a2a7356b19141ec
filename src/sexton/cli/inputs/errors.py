"""The error for bad input. Its text stays one printable line, whatever the input held."""

from collections.abc import Callable

SHOWN_CHARACTERS = 200

# Tells the user of something that may be a mistake, and goes on.
Warn = Callable[[str], None]


class InputError(Exception):
    """Names the value, the cause and the next step."""


def show(value: str, limit: int = SHOWN_CHARACTERS) -> str:
    """Quote a value for a message, with control characters and undecodable bytes escaped."""
    return repr(value[:limit]).replace("\\udc", "\\x") + ("..." if len(value) > limit else "")
