"""The commands that act on jobs: `wait`, `cancel`, `kill`, `signal`, `retry` and `forget`."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import click

from sexton.cli import common, ids
from sexton.cli.output import status, words
from sexton.client.blocking import BlockingClient
from sexton.model import units
from sexton.protocol import client as cp
from sexton.protocol.agent import StopMode

_MAX_LINES = 10


def _on_jobs(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    def decorate(function: Callable[..., Any]) -> click.Command:
        for flag in (
            common.service_flags,
            click.option("--failed", is_flag=True, help="The jobs that failed."),
            click.option("--all", "every", is_flag=True, help="Every job."),
            click.argument("jobs", nargs=-1, metavar="[ID|RANGE]..."),
        ):
            function = flag(function)
        return click.command(name)(function)

    return decorate


def _selection(flags: dict[str, Any]) -> cp.Selection:
    named, every, failed = flags["jobs"], flags["every"], flags["failed"]
    if named and every:
        raise ValueError("give ids or --all, not both")
    if not (named or every or failed):
        raise ValueError("name the jobs: ids, ranges such as 10-20, --all or --failed")
    return cp.Selection(ids.ranges(named) if named else None, ["failed"] if failed else None)


def _await(stop_mode: StopMode | None, timeout: str | None, flags: dict[str, Any]) -> int:
    with common.plain_errors():
        selection = _selection(flags)
    with common.service(flags["state"], timeout, persists=True) as client:
        # While the journal cannot be written, jobs die but do not become final.
        probe = cp.AwaitJobs(cp.Selection([]), stop_mode) if stop_mode else None
        answer = client.ask(cp.AwaitJobs(selection, stop_mode, timeout is not None), probe=probe)
        client.deadline = None
        if selection.ranges is None and answer["last"]:
            selection.ranges = [(1, answer["last"])]  # not those that were submitted meanwhile
            selection.lenient = True
        if flags["as_json"]:
            touched = cp.Selection(answer["live"], lenient=True)
            shown = touched if stop_mode and not flags["jobs"] else selection
            common.print_array(client.jobs(shown))
        for job_id in answer["stuck"][:_MAX_LINES]:
            pids = ", ".join(map(str, client.ask(cp.ShowJob(job_id))["pids"]))
            status.say(f"job {job_id} is stuck: SIGKILL did not end pid {pids}")
        bad = answer["stuck"] or (stop_mode is None and _report_failures(client, selection))
    return status.NOT_DONE if bad else status.OK


def _report_failures(client: BlockingClient, selection: cp.Selection) -> bool:
    selection.states = selection.states or ["failed", "cancelled"]
    bad = list(islice(client.jobs(selection), _MAX_LINES + 1))
    for job in bad[:_MAX_LINES]:
        error = f": {job['error']}" if job["error"] else ""
        status.say(f"job {job['id']} ({job['name']}): {words.state(job)}{error}")
    if len(bad) > _MAX_LINES:
        status.say("and more; see `sexton list --only failed,cancelled`")
    return bool(bad)


@_on_jobs("wait")
@common.timeout_flag
def wait_command(timeout: str | None, **flags: Any) -> int:
    """Wait until jobs have ended. The status is 1 unless all are done.

    \b
    Example:
      sexton wait --all --timeout 2h
    """
    return _await(None, timeout, flags)


@_on_jobs("cancel")
@common.timeout_flag
def cancel_command(timeout: str | None, **flags: Any) -> int:
    """Stop jobs with SIGTERM, then SIGKILL after their grace, and wait until they are gone.

    \b
    Example:
      sexton cancel 10-20
    """
    return _await("cancel", timeout, flags)


@_on_jobs("kill")
@common.timeout_flag
def kill_command(timeout: str | None, **flags: Any) -> int:
    """Stop jobs with SIGKILL at once, and wait until they are gone.

    \b
    Example:
      sexton kill --all
    """
    return _await("kill", timeout, flags)


@_on_jobs("signal")
@click.option("-s", "--signal", "name", metavar="SIG", required=True, help="A name or number.")
def signal_command(name: str, **flags: Any) -> int:
    """Send a signal to the main process of each running job.

    \b
    Example:
      sexton signal -s USR1 7
    """
    with common.service(flags["state"]) as client:
        selection = _selection(flags)
        signalled = client.ask(cp.SignalJobs(selection, units.signal_number("-s", name)))
        if flags["as_json"]:
            common.print_json(signalled)
    named = {first for first, last in selection.ranges or () if first == last}
    missed = sorted(named.difference(signalled))
    for job_id in missed[:_MAX_LINES]:
        status.say(f"job {job_id} is not running, or its node is out of reach")
    if not signalled and not missed:
        status.say("none of these jobs is running")
    return status.NOT_DONE if missed else status.OK


@_on_jobs("retry")
def retry_command(**flags: Any) -> None:
    """Run jobs that have ended again, as new jobs, and print the new ids.

    --failed and --all leave out jobs that are done, or were retried before.

    \b
    Example:
      sexton retry --failed
    """
    with common.service(flags["state"]) as client:
        selection = _selection(flags)
        if flags["every"] and not flags["failed"]:
            selection.states = ["failed", "cancelled"]
        pairs = client.ask(cp.RetryJobs(selection))
        if flags["as_json"]:
            common.print_json([new for _, new in pairs])
        elif pairs:
            common.out("\n".join(str(new) for _, new in pairs))


@_on_jobs("forget")
def forget_command(**flags: Any) -> None:
    """Remove jobs that have ended, with their events, output and results.

    \b
    Example:
      sexton forget --all
    """
    with common.service(flags["state"]) as client:
        counts = client.ask(cp.ForgetJobs(_selection(flags)))
        if flags["as_json"]:
            common.print_json(counts)
            return
    kept = f"; kept {counts['kept']:,} that are live or in housekeeping" if counts["kept"] else ""
    status.say(f"forgot {status.plural(counts['forgotten'], 'job')}{kept}")
