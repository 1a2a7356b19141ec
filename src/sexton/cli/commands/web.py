"""The commands for a browser: `web` and `report`."""

import os
import sqlite3
from contextlib import closing
from importlib.util import find_spec

import click

from sexton.cli import common
from sexton.cli.output import status
from sexton.client.offline import RecordsClient
from sexton.client.transports.endpoint import Endpoint
from sexton.store.state_dir import StateError
from sexton.web import report

_EXTRA = ("starlette", "uvicorn", "prometheus_client")


@click.command("web")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=0,
    metavar="N",
    help="The port on 127.0.0.1.  [default: any free one]",
)
@common.endpoint_flags
def web_command(port: int, state: Endpoint) -> None:
    """Serve a live page and /metrics, and print their address.

    \b
    Example:
      sexton web --port 8750
    """
    if not all(map(find_spec, _EXTRA)):
        raise click.ClickException("the page needs an extra: pip install 'sexton[web]'")
    from sexton.web import server

    with common.plain_errors():

        def announce(address: str) -> None:
            common.out(address)
            try:
                state.dial().close()
            except StateError as error:
                status.say(str(error))

        server.serve(state, port, announce)


@click.command("report")
@click.argument("file", metavar="FILE.html", type=click.Path(dir_okay=False, readable=False))
@common.endpoint_flags
def report_command(file: str, state: Endpoint) -> None:
    """Write a run's jobs, failures, results and timeline as one file.

    It needs no running service, and overwrites no file but a report.

    \b
    Example:
      sexton report run.html --state sweep
    """
    with common.plain_errors():
        directory = state.directory
        if directory and not directory.has("journal.db"):
            remedy = "name a state directory with --state"
            raise click.ClickException(f"{directory.path} holds no journal; {remedy}")
        _check_overwrite(file)
        try:
            with closing(RecordsClient(state)) as client:
                page = report.make(client.ask, os.path.basename(state.name))
        except sqlite3.Error as error:
            raise click.ClickException(
                f"cannot keep the jobs in a temporary file: {error}"
            ) from None
        try:
            with open(file, "w", encoding="utf-8") as out:
                out.write(page)
        except OSError as error:
            raise click.ClickException(f"cannot write {file}: {error.strerror}") from None


def _check_overwrite(file: str) -> None:
    if not os.path.isfile(file):
        return
    try:
        with open(file, "rb") as old:
            start = old.read(1000)
    except OSError as error:
        raise click.ClickException(f"cannot tell if {file} is a report: {error.strerror}") from None
    if start and not report.is_report(start):
        raise click.ClickException(
            f"{file} exists and is not a report; name another file, such as report.html"
        )
