"""Exit statuses, and messages on stderr."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from sexton.model.units import printable

OK = 0
NOT_DONE = 1
BAD_INPUT = 2
TIMED_OUT = 124
INTERRUPTED = 128 + signal.SIGINT
CLOSED_PIPE = 128 + signal.SIGPIPE


def say(text: str, prefix: str = "sexton: ") -> None:
    """One line, whatever the text holds. Nobody may be left to read it."""
    with suppress(OSError):
        os.write(2, f"{prefix}{printable(text)}\n".encode())


def warn(text: str) -> None:
    """As `say`, but a progress bar may be on the line."""
    has_bar = os.isatty(2) and os.environ.get("TERM") != "dumb"
    say(text, "\r\x1b[K" * has_bar + "sexton: ")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


@contextmanager
def bad_input(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise click.ClickException(str(error)) from None
