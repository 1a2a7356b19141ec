"""`sexton pilot`: machines from a batch scheduler, Ray or SSH for the service."""

from typing import Any

import click

from sexton.cli import common, flags
from sexton.cli.output import printer
from sexton.cli.output.words import JsonView
from sexton.client.blocking import BlockingClient
from sexton.client.offline import RecordsClient
from sexton.client.pilot_options import pilot_spec
from sexton.model import units
from sexton.model.pilots import PilotStopMode
from sexton.protocol import client as cp


@click.group("pilot")
def pilot_command() -> None:
    """Add, list and end allocations from Slurm, Grid Engine, Ray or SSH."""


@pilot_command.command("add")
@click.argument("engine")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[-- ENGINE ARGS]")
@flags.pilot_flags("")
@flags.agent_flags
@common.with_client
def _add(
    client: BlockingClient, engine: str, arguments: tuple[str, ...], as_json: bool, **rest: Any
) -> None:
    """Request a pilot from slurm, gridengine, here, ray, ssh or local, and print its id.

    \b
    Examples:
      sexton pilot add slurm --nodes 4 --cpus 32 --time 2h -- --partition short
      sexton pilot add slurm --cpus 8 --time 1h --auto --max 10
      sexton pilot add gridengine --cpus 8 --time 2h -- -q long
      sexton pilot add ssh --host lab1 --host lab2
    """
    given = flags.take_pilot(rest)
    given["args"] = [*given.get("args", ()), *arguments]
    view = client.ask(cp.AddPilot(pilot_spec(engine, given | rest)))
    if as_json:
        common.print_json(view)
    else:
        common.out(str(view["id"]))


def _row(view: JsonView) -> list[object]:
    engine = f"{view['engine']} (auto)" if view["auto"] else view["engine"]
    nodes = None if view["auto"] else f"{view['joined']}/{view['nodes']}"
    return [view["id"], engine, view["engine_id"], view["state"], nodes, view["reason"]]


@pilot_command.command("list")
@common.with_records
def _list(client: RecordsClient, as_json: bool) -> None:
    """List the pilots.

    \b
    Example:
      sexton pilot list
    """
    views = client.ask(cp.ListPilots())
    common.show(as_json, views, "ID ENGINE ENGINE_ID STATE NODES REASON", _row)


def _id(text: str) -> int:
    return units.count("the pilot's id", text, most=2**53)


@pilot_command.command("logs")
@click.argument("which", metavar="ID")
@common.with_records
def _logs(client: RecordsClient, which: str, as_json: bool) -> None:
    """Print what a pilot's engine and agents wrote.

    \b
    Example:
      sexton pilot logs 1
    """
    log = client.ask(cp.ReadPilotLog(_id(which)))
    if as_json:
        common.print_json({"id": _id(which), "log": log.decode(errors="replace")})
    else:
        printer.write(1, log)


def _stop(stop_mode: PilotStopMode, given: dict[str, Any]) -> None:
    if given["every"] == bool(given["ids"]):
        raise click.ClickException("name the pilots by their ids, or give --all")
    with common.service(given["state"], given["timeout"], persists=True) as client:
        views = client.ask(cp.AwaitPilots(stop_mode, list(map(_id, given["ids"])) or None))
        if given["as_json"]:
            common.print_array(views)


_ids_argument = click.argument("ids", nargs=-1, metavar="ID...")
_all_flag = click.option("--all", "every", is_flag=True, help="Every live pilot.")
_stop_flags = flags.all_of([_ids_argument, _all_flag, common.timeout_flag, common.service_flags])


@pilot_command.command("cancel")
@click.option("--drain", is_flag=True, help="Let running jobs finish first.")
@_stop_flags
def _cancel(drain: bool, **rest: Any) -> None:
    """Ask a pilot's agents to cancel their jobs and leave, and wait until it is gone.

    \b
    Example:
      sexton pilot cancel --drain 1
    """
    _stop("drain" if drain else "cancel", rest)


@pilot_command.command("kill")
@_stop_flags
def _kill(**rest: Any) -> None:
    """End a pilot by force, also during a cancel, and wait until it is gone.

    \b
    Example:
      sexton pilot kill 1
    """
    _stop("kill", rest)
