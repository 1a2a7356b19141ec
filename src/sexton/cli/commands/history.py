"""The commands that tell of one job: `show`, `logs` and `events`."""

import shlex
from typing import Any

import click
from msgspec import structs

from sexton.cli import common, ids, selecting
from sexton.cli.output import printer, status, words
from sexton.cli.output.words import JsonView
from sexton.client.blocking import follow_output
from sexton.client.offline import RecordsClient
from sexton.client.transports.endpoint import Endpoint
from sexton.model import units
from sexton.model.groups import merged
from sexton.model.jobs import FINAL, OutputStream
from sexton.model.units import show_returncode, show_size
from sexton.protocol import client as cp
from sexton.store.state_dir import NoService

_TIMES = ("submitted", "started", "ended")
_job_argument = click.argument("job", metavar="[ID]", required=False)


@click.command("show")
@_job_argument
@selecting.group_flags
@common.with_records
def show_command(
    client: RecordsClient, job: str | None, group: str | None, where: tuple[str, ...], as_json: bool
) -> None:
    """Show one job, and why it waits if it does.

    \b
    Example:
      sexton show 7
    """
    view = client.ask(cp.ShowJob(selecting.one(client.ask, job, group, where)))
    if as_json:
        common.print_json(view)
        return
    needs = {name: n for name, n in view["needs"].items() if (name, n) != ("nodes", 1)}
    unrepeated = view["reason"] == "lost" and not view["reentrant"]
    common.print_fields({
        "job": view["id"],
        "name": view["name"],
        "group": view["group"],
        "params": words.pairs(view["params"]),
        "state": words.state(view),
        "why": view["why"] and f"it {view['why']}",
        "error": view["error"],
        "results": view["results_error"] or words.pairs(view["results"]),
        "rerun": "no, as it is not reentrant" if unrepeated else None,
        "stuck pids": view["pids"],
        "command": view["command"] and shlex.join(view["command"]),
        "directory": view["cwd"],
        "stdout": view["stdout"],
        "stderr": view["stderr"],
        "key": view["key"],
        "needs": words.amounts(needs),
        "priority": view["priority"] or None,
        "after": [*view["after"], *view["after_any"], *view["after_groups"]][:20],
        "node": view["node"],
        "attempts": view["attempts"] or None,
        **{name: view[name] and words.when(view[name]) for name in _TIMES},
        "wall time": words.duration(view["wall_time"]),
        "elapsed": None if view["wall_time"] is not None else words.duration(view["elapsed"]),
        "CPU time": words.duration(view["cpu_time"]),
        "memory": view["peak_memory"] and f"{show_size(view['peak_memory'])} at its peak",
        "leftovers": view["leftovers"] or None,
        "retried as": view["retried_as"],
    })  # fmt: skip
    for line in (view["traceback"] or "").splitlines():
        common.out(f"  {words.cell(line)}")


@click.command("logs")
@_job_argument
@selecting.group_flags
@click.option("-f", "--follow", "wait", is_flag=True, help="Go on until the job has ended.")
@click.option("--attempt", metavar="N", help="Of this attempt, from 1.  [default: the last]")
@common.service_flags
def logs_command(
    job: str | None,
    group: str | None,
    where: tuple[str, ...],
    wait: bool,
    attempt: str | None,
    state: Endpoint,
    as_json: bool,
) -> None:
    """Print a job's stdout and stderr, byte for byte.

    \b
    Examples:
      sexton logs -f 7
      sexton logs --group fit --where seed=3 --attempt 1
    """
    with common.records(state, persists=wait) as client:
        number = 0 if attempt is None else units.count("--attempt", attempt, least=1)
        view = client.ask(cp.ShowJob(job_id := selecting.one(client.ask, job, group, where)))
        if wait and client.no_service and view["state"] not in FINAL:
            raise NoService(client.no_service)
        kept: dict[OutputStream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        places = dict.fromkeys(kept, (0, number))
        pieces = follow_output(client.ask, job_id, places, wait=wait, only_that=bool(number))
        for stream, data in pieces:
            if as_json:
                kept[stream] += data
            else:
                printer.write(1 if stream == "stdout" else 2, data)
        if as_json:
            texts = {str(name): data.decode(errors="replace") for name, data in kept.items()}
            common.print_json({"id": job_id, **texts})
        for stream in filter(view.get, kept):
            status.say(f"the {stream} of job {job_id} goes to {view[stream]}")


@click.command("events")
@_job_argument
@selecting.group_flags
@click.option("-f", "--follow", "wait", is_flag=True, help="Go on as more happens.")
@common.service_flags
def events_command(
    job: str | None,
    group: str | None,
    where: tuple[str, ...],
    wait: bool,
    state: Endpoint,
    as_json: bool,
) -> None:
    """List the events of one job, of a group, or of the whole service.

    \b
    Example:
      sexton events 7
    """
    with common.records(state, persists=wait) as client:
        which, after = None if job is None else ids.one(job), 0
        selection = selecting.of((), group, where)
        if group:
            client.ask(cp.ListGroups(name=group))
        selecting.check_where(client.ask, selection)
        while page := client.ask(cp.ListEvents(which, after, wait)):
            after = page[-1]["seq"]
            if group or where:
                page = _selected(client, selection, page)
            if as_json:
                printer.write(1, b"".join(map(common.json_line, page)))
            elif page:
                common.out("\n".join(map(_event_line, page)))


def _selected(
    client: RecordsClient, selection: cp.Selection, page: list[JsonView]
) -> list[JsonView]:
    spans = merged((event["job"], event["job"]) for event in page if "job" in event)
    jobs = {
        job["id"] for job in client.jobs(structs.replace(selection, ranges=spans, lenient=True))
    }
    return [event for event in page if event.get("job") in jobs]


def _event_line(event: JsonView) -> str:
    seq, time, kind = event.pop("seq"), event.pop("time"), event.pop("type")
    details = " ".join(_detail(name, value) for name, value in event.items())
    return f"{seq:>6}  {words.when(time)}.{int(time % 1 * 1000):03}  {kind:9} {details}".rstrip()


def _detail(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return words.cell(words.amounts(value))
    if name == "signal":
        value = show_returncode(-value)
    elif name.endswith("_time"):
        value = words.duration(value)
    elif name == "peak_memory":
        value = show_size(value).replace(" ", "")
    return f"{name}={words.cell(value)}"
