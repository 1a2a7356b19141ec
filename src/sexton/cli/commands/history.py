"""The commands that show jobs: `status`, `list`, `show`, `logs` and `events`."""

import shlex
from typing import Any

import click

from sexton.cli import common, ids
from sexton.cli.output import printer, status, words
from sexton.cli.output.words import JsonView
from sexton.client.blocking import BlockingClient, follow_output
from sexton.model.jobs import STATES, OutputStream, State
from sexton.model.units import show_returncode, show_size
from sexton.protocol import client as cp

_TIMES = ("submitted", "started", "ended")


@click.command("status")
@common.with_client
def status_command(client: BlockingClient, as_json: bool) -> None:
    """Show the service, and how many jobs are in each state.

    \b
    Example:
      sexton status --json
    """
    report = client.ask(cp.Status())
    if as_json:
        common.print_json(report)
        return
    controller, audit = report["controller"], report["audit"]

    def counts(of: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {name}" for name, count in of.items() if count) or "none"

    found = status.plural(audit["findings"], "finding") if audit and audit["findings"] else "clean"
    _print_fields({
        "service": f"{client.directory.path}, pid {controller['pid']}",
        "trouble": controller["trouble"],
        "shortage": "; ".join(report["shortages"]),
        "jobs": counts(report["jobs"]),
        "nodes": counts(report["nodes"]),
        "audit": f"{found}, at {words.when(audit['time'])}" if audit else "not yet run",
    })  # fmt: skip


def _print_fields(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if value not in (None, "", [], 0):
            common.out(f"{name + ':':11} {words.cell(value)}")


def _job_row(job: JsonView) -> list[object]:
    return [job["id"], words.state(job), job["node"], words.duration(job["wall_time"]), job["name"]]


@click.command("list")
@click.argument("jobs", nargs=-1, metavar="[ID|RANGE]...")
@click.option("--only", metavar="STATE,...", help="Only jobs in these states.")
@click.option("--failed", is_flag=True, help="The same as --only failed.")
@click.option("--all", "every", is_flag=True, hidden=True, expose_value=False)
@common.with_client
def list_command(
    client: BlockingClient, jobs: tuple[str, ...], only: str | None, failed: bool, as_json: bool
) -> None:
    """List jobs, by id.

    \b
    Example:
      sexton list --only running,stuck
    """
    states: list[State] = ["failed"] * failed
    for name in only.lower().replace(",", " ").split() if only else ():
        if name not in STATES:
            raise ValueError(f"{name!r} is no state; they are {', '.join(STATES)}")
        states.append(name)
    selection = cp.Selection(ids.ranges(jobs) if jobs else None, states or None)
    common.show(as_json, client.jobs(selection), "ID STATE NODE TIME NAME", _job_row)


@click.command("show")
@click.argument("job", metavar="ID")
@common.with_client
def show_command(client: BlockingClient, job: str, as_json: bool) -> None:
    """Show one job, and why it waits if it does.

    \b
    Example:
      sexton show 7
    """
    view = client.ask(cp.ShowJob(ids.one(job)))
    if as_json:
        common.print_json(view)
        return
    needs = {name: n for name, n in view["needs"].items() if (name, n) != ("nodes", 1)}
    unrepeated = view["reason"] == "lost" and not view["reentrant"]
    _print_fields({
        "job": view["id"],
        "name": view["name"],
        "state": words.state(view),
        "why": view["why"] and f"it {view['why']}",
        "error": view["error"],
        "rerun": "no, as it is not reentrant" if unrepeated else None,
        "stuck pids": view["pids"],
        "command": view["command"] and shlex.join(view["command"]),
        "directory": view["cwd"],
        "key": view["key"],
        "needs": words.amounts(needs),
        "priority": view["priority"] or None,
        "after": view["after"][:20],
        "node": view["node"],
        "attempts": view["attempts"] or None,
        **{name: view[name] and words.when(view[name]) for name in _TIMES},
        "wall time": words.duration(view["wall_time"]),
        "CPU time": words.duration(view["cpu_time"]),
        "memory": view["peak_memory"] and f"{show_size(view['peak_memory'])} at its peak",
        "leftovers": view["leftovers"] or None,
        "retried as": view["retried_as"],
    })  # fmt: skip
    for line in (view["traceback"] or "").splitlines():
        common.out(f"  {words.cell(line)}")


@click.command("logs")
@click.argument("job", metavar="ID")
@click.option("-f", "--follow", "wait", is_flag=True, help="Go on until the job has ended.")
@common.service_flags
def logs_command(job: str, wait: bool, state: str | None, as_json: bool) -> None:
    """Print a job's stdout and stderr, byte for byte.

    \b
    Example:
      sexton logs -f 7
    """
    with common.service(state, persists=wait) as client:
        kept: dict[OutputStream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        places = dict.fromkeys(kept, (0, 0))
        for stream, data in follow_output(client.ask, ids.one(job), places, wait=wait):
            if as_json:
                kept[stream] += data
            else:
                printer.write(1 if stream == "stdout" else 2, data)
        if as_json:
            texts = {str(name): data.decode(errors="replace") for name, data in kept.items()}
            common.print_json({"id": ids.one(job), **texts})


@click.command("events")
@click.argument("job", metavar="[ID]", required=False)
@click.option("-f", "--follow", "wait", is_flag=True, help="Go on as more happens.")
@common.service_flags
def events_command(job: str | None, wait: bool, state: str | None, as_json: bool) -> None:
    """List the events of one job, or of the whole service.

    \b
    Example:
      sexton events 7
    """
    with common.service(state, persists=wait) as client:
        which, after = None if job is None else ids.one(job), 0
        while page := client.ask(cp.ListEvents(which, after, wait)):
            after = page[-1]["seq"]
            if as_json:
                printer.write(1, b"".join(map(common.json_line, page)))
            else:
                common.out("\n".join(map(_event_line, page)))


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
