"""What the commands that talk to a service have in common: flags, errors and output."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import wraps
from itertools import chain, islice
from typing import Any

import click
import msgspec

from sexton.cli.output import printer, status
from sexton.cli.output.words import JsonView, cell
from sexton.client.blocking import BlockingClient
from sexton.client.offline import RecordsClient
from sexton.client.transports.endpoint import Endpoint
from sexton.model import units
from sexton.protocol.client import Status
from sexton.store.state_dir import StateError

state_flag = click.option(
    "--state", metavar="DIR", help="The state directory.  [default: SEXTON_STATE, or the user's]"
)
access_flag = click.option(
    "--access",
    metavar="FILE",
    help="The client.json of a service elsewhere.  [default: SEXTON_ACCESS]",
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
timeout_flag = click.option("--timeout", metavar="TIME", help="Exit with 124 after TIME.")

_ROWS = 1000
_ON_NODES = ("running", "stopping", "stuck")


def endpoint(state: str | None, access: str | None) -> Endpoint:
    with plain_errors():
        return Endpoint.chosen(state, access, "--state and --access")


def endpoint_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command --state and --access. Its `state` is the `Endpoint` that they choose."""

    @wraps(function)
    def command(state: str | None, access: str | None, **flags: Any) -> Any:
        return function(state=endpoint(state, access), **flags)

    return state_flag(access_flag(command))


def service_flags(function: Callable[..., Any]) -> Callable[..., Any]:
    return endpoint_flags(json_flag(function))


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        os._exit(status.CLOSED_PIPE)
    except TimeoutError:
        status.say("the time was up before all had ended")
        raise click.exceptions.Exit(status.TIMED_OUT) from None
    except (StateError, ValueError, OSError) as error:
        raise click.ClickException(str(error)) from None


@contextmanager
def service(
    state: Endpoint, timeout: str | None = None, *, persists: bool = False
) -> Iterator[BlockingClient]:
    with plain_errors():
        timeout_s = None if timeout is None else units.seconds("--timeout", timeout)
        with closing(BlockingClient(state, timeout_s, persists=persists)) as client:
            yield client


@contextmanager
def records(
    state: Endpoint, timeout: str | None = None, *, persists: bool = False
) -> Iterator[RecordsClient]:
    """For a command that only reads, and so needs no service."""
    with plain_errors():
        timeout_s = None if timeout is None else units.seconds("--timeout", timeout)
        with closing(RecordsClient(state, timeout_s, persists=persists)) as client:
            if client.no_service and any(map(client.ask(Status())["jobs"].get, _ON_NODES)):
                status.say(f"this is what was last recorded, as {client.no_service}")
            yield client


def with_records(function: Callable[..., int | None]) -> Callable[..., int | None]:
    """Gives a command that only reads the service's flags, and calls it with a client."""

    @wraps(function)
    def command(state: Endpoint, **flags: Any) -> int | None:
        with records(state) as client:
            return function(client, **flags)

    return service_flags(command)


def with_client(function: Callable[..., int | None]) -> Callable[..., int | None]:
    """Gives a command the service's flags, and calls it with a client of that service."""

    @wraps(function)
    def command(state: Endpoint, **flags: Any) -> int | None:
        with service(state) as client:
            return function(client, **flags)

    return service_flags(command)


def out(text: str) -> None:
    printer.write(1, text.encode(errors="backslashreplace") + b"\n")


def json_line(value: object) -> bytes:
    return msgspec.json.encode(value) + b"\n"


def print_json(value: object) -> None:
    printer.write(1, json_line(value))


def _batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while batch := list(islice(rest, _ROWS)):
        yield batch


def print_array(items: Iterable[object]) -> None:
    """In flat memory, an item a line."""
    opening = b"["
    for batch in _batches(items):
        printer.write(1, opening + b",\n ".join(map(msgspec.json.encode, batch)))
        opening = b",\n "
    printer.write(1, b"[]\n" if opening == b"[" else b"]\n")


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns only grow, so that rows can be printed as they come. No rows, no heads."""
    widths = [0] * len(heads)
    for number, batch in enumerate(_batches(rows)):
        cells = [list(map(cell, row)) for row in chain([heads] * (not number), batch)]
        widths = [max(width, *(len(row[at]) for row in cells)) for at, width in enumerate(widths)]
        out("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


def print_fields(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if value not in (None, "", [], 0):
            out(f"{name + ':':11} {cell(value)}")


def show(as_json: bool, items: Iterable[JsonView], heads: str, row: Callable[..., Any]) -> None:
    if as_json:
        print_array(items)
    else:
        print_table(heads.split(), map(row, items))
