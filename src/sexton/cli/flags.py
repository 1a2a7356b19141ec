"""The flags that say what to run, and how."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from sexton.cli import inputs

F = TypeVar("F", bound=Callable[..., Any])

_INPUTS = [
    click.option("--shell", is_flag=True, help="Run the command through /bin/sh."),
    click.option("--table", metavar="FILE", help="One job for each row; {column} is its cell."),
    click.option("--range", "span", metavar="A-B", help="One job for each number from A to B."),
    click.option("--file", metavar="FILE", help="One shell command a line."),
    click.option("-0", "--null", is_flag=True, help="Values on stdin end in NUL, not newline."),
    click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND [::: VALUE...]"),
]
_OPTIONS = [
    click.option("--name", metavar="TEXT", help="What to call the jobs in messages."),
    click.option("--cpus", metavar="N", help="CPUs that each job holds.  [default: 1]"),
    click.option("--timeout", metavar="TIME", help="Stop a job after 90, 90s, 2h or 1:30:00."),
    click.option("--grace", metavar="TIME", help="From SIGTERM to SIGKILL.  [default: 5s]"),
    click.option("--retries", metavar="N", help="Run a job that failed again, up to N times."),
    click.option("--env", metavar="NAME=VALUE", multiple=True, help="Add a variable."),
    click.option("--cwd", metavar="DIR", help="The directory to run in."),
]


def job_flags(function: F) -> F:
    for flag in reversed([*_INPUTS, *_OPTIONS]):
        function = flag(function)
    return function


def pairs(flag: str, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise ValueError(f"{flag} is {text!r}, but must be NAME=VALUE")
    return dict(text.split("=", 1) for text in texts)


def take_plan(flags: dict[str, Any]) -> inputs.Plan:
    """Removes the input flags. Raises InputError."""
    sources = {name: flags.pop(name) for name in ("shell", "table", "span", "file", "null")}
    return inputs.plan(flags.pop("words"), **sources)


def options(flags: dict[str, Any]) -> dict[str, Any]:
    """What `take_plan` leaves, as `Pool.options` takes it. Raises ValueError."""
    given = {name: value for name, value in flags.items() if value is not None}
    return given | {"env": pairs("--env", flags["env"])}
