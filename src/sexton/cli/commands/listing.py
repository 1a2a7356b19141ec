"""The commands that count and list jobs: `status`, `groups` and `list`."""

from collections.abc import Iterator
from itertools import chain, islice

import click

from sexton.cli import common, selecting
from sexton.cli.output import printer, status, words
from sexton.cli.output.words import JsonView
from sexton.client import job_table
from sexton.client.blocking import BlockingClient, list_groups
from sexton.client.offline import RecordsClient
from sexton.model.jobs import STATES, State
from sexton.protocol import client as cp

_FIRST_ROWS = 1000  # these decide which columns a list has
_MAX_PARAMS = 60  # characters
_MAX_LINES = 10


@click.command("status")
@common.with_client
def status_command(client: BlockingClient, as_json: bool) -> None:
    """Show the service, how many jobs are in each state, and the current groups.

    The status is 2 if no service runs.

    \b
    Example:
      sexton status --json
    """
    report = client.ask(cp.Status())
    if as_json:
        common.print_json(report)
        return
    controller, audit = report["controller"], report["audit"]
    found = status.plural(audit["findings"], "finding") if audit and audit["findings"] else "clean"
    common.print_fields({
        "service": f"{client.endpoint.name}, pid {controller['pid']}{client.endpoint.on_host}",
        "trouble": controller["trouble"],
        "shortage": "; ".join(report["shortages"]),
        "jobs": words.counts(report["jobs"]),
        "nodes": words.counts(report["nodes"]),
        "shared": ", ".join(
            f"{name}: {each['free']:g} of {each['total']:g} free"
            for name, each in report["shared"].items()
        ),
        "audit": f"{found}, at {words.when(audit['time'])}" if audit else "not yet run",
    })  # fmt: skip
    if report["groups"]:
        common.out("")
        common.show(False, report["groups"], _GROUP_HEADS, _group_row)


_GROUP_HEADS = "GROUP ENDED LEFT JOBS"


def _group_row(group: JsonView) -> list[object]:
    left = group["time_left"]
    return [
        group["name"],
        words.ended(group),
        left and words.span(left),
        words.counts(group["jobs"] | {"not submitted": group["unsubmitted"]}),
    ]


@click.command("groups")
@common.with_records
def groups_command(client: RecordsClient, as_json: bool) -> None:
    """List the groups, with their progress and the time that they have left.

    \b
    Example:
      sexton groups
    """
    common.show(as_json, list_groups(client.ask), _GROUP_HEADS, _group_row)


@click.command("list")
@click.argument("jobs", nargs=-1, metavar="[ID|RANGE]...")
@selecting.group_flags
@click.option("--only", metavar="STATE,...", help="Only jobs in these states.")
@click.option("--failed", is_flag=True, help="The same as --only failed.")
@click.option("--all", "every", is_flag=True, help="Also the jobs that were retried.")
@click.option("--csv", "as_csv", is_flag=True, help="Print a table of params and results.")
@common.with_records
def list_command(
    client: RecordsClient,
    jobs: tuple[str, ...],
    group: str | None,
    where: tuple[str, ...],
    only: str | None,
    failed: bool,
    every: bool,
    as_csv: bool,
    as_json: bool,
) -> None:
    """List jobs in the order of their inputs. A retry takes the place of the job that it retries.

    Jobs are listed by id, retried or not, with --all, with ids alone, or with --json alone.

    \b
    Examples:
      sexton list --only running,stuck
      sexton list --group fit --where lr=0.1 --csv
    """
    if as_csv and as_json:
        raise ValueError("give --csv or --json, not both")
    states: list[State] = ["failed"] * failed
    for name in only.lower().replace(",", " ").split() if only else ():
        if name not in STATES:
            raise ValueError(f"{name!r} is no state; they are {', '.join(STATES)}")
        states.append(name)
    selection = selecting.of(jobs, group, where)
    selection.states = states or None
    is_filtered = bool(states or group or where)
    selection.by_input = not every and (as_csv or is_filtered or not (jobs or as_json))
    selecting.check_where(client.ask, selection, must_match=False)
    if as_csv:
        _print_csv(client, selection)
    elif as_json:
        common.print_array(client.jobs(selection))
    else:
        _print_jobs(client.jobs(selection), with_group=group is None)


def _print_jobs(jobs: Iterator[JsonView], with_group: bool) -> None:
    first = list(islice(jobs, _FIRST_ROWS))
    has_group = with_group and any(job["group"] for job in first)
    has_params = any(job["params"] for job in first)

    def row(job: JsonView) -> list[object]:
        retried = f", retried as {job['retried_as']}" if job["retried_as"] else ""
        params = words.pairs(job["params"])
        params = params if len(params) <= _MAX_PARAMS else f"{params[: _MAX_PARAMS - 3]}..."
        return [
            job["id"], words.state(job) + retried, job["node"], words.duration(job["elapsed"]),
            *[job["group"]] * has_group, *[params] * has_params, job["name"],
        ]  # fmt: skip

    heads = f"ID STATE NODE TIME {'GROUP ' * has_group}{'PARAMS ' * has_params}NAME"
    common.show(False, chain(first, jobs), heads, row)


def _print_csv(client: RecordsClient, selection: cp.Selection) -> None:
    columns = client.ask(cp.ListColumns(selection))
    params, results = set(columns["params"]), set(columns["results"])
    unread, late = 0, 0

    def jobs() -> Iterator[JsonView]:
        nonlocal unread, late
        for job in client.jobs(selection):
            late += not (params.issuperset(job["params"]) and results.issuperset(job["results"]))
            unread += bool(job["results_error"])
            if job["results_error"] and unread <= _MAX_LINES:
                status.say(f"job {job['id']} ({job['name']}): {job['results_error']}")
            yield job

    printer.copy(job_table.pieces(jobs(), columns["params"], columns["results"]), 1, None)
    if unread > _MAX_LINES:
        status.say(f"and so for {status.plural(unread - _MAX_LINES, 'more job')}")
    if late:
        status.say(f"{status.plural(late, 'job')} brought new columns meanwhile; list them again")
