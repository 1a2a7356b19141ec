"""The commands that act on jobs: `wait`, `cancel`, `kill`, `signal`, `retry` and `forget`."""

import re
from collections.abc import Callable
from typing import Any

import click
from msgspec import structs

from sexton.cli import common, flags, selecting, waiting
from sexton.cli.output import status
from sexton.client import options
from sexton.client.transports.endpoint import Endpoint
from sexton.client.uploads import Uploader
from sexton.model import units
from sexton.model.jobs import Options
from sexton.protocol import client as cp
from sexton.protocol.agent import StopMode

# The fields of `Options` that each option sets, where they have other names.
_FIELDS = {
    "timeout": ("timeout_s", "next_timeout_s"),
    "memory": ("memory", "next_memory"),
    "grace": ("grace_s",),
}


def _on_jobs(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    def decorate(function: Callable[..., Any]) -> click.Command:
        return click.command(name)(selecting.job_flags(common.service_flags(function)))

    return decorate


def _await(stop_mode: StopMode | None, timeout: str | None, given: dict[str, Any]) -> int:
    with common.plain_errors():
        selection = selecting.take(given)
    if stop_mode:
        return waiting.stop(given["state"], timeout, selection, stop_mode, given["as_json"])
    return waiting.wait(given["state"], timeout, selection, given["as_json"])


@_on_jobs("wait")
@common.timeout_flag
def wait_command(timeout: str | None, **given: Any) -> int:
    """Wait until jobs have ended. The status is 1 unless all are done.

    \b
    Example:
      sexton wait --group fit --timeout 2h
    """
    return _await(None, timeout, given)


@_on_jobs("cancel")
@common.timeout_flag
def cancel_command(timeout: str | None, **given: Any) -> int:
    """Stop jobs with SIGTERM, then SIGKILL after their grace, and wait until they are gone.

    \b
    Example:
      sexton cancel 10-20
    """
    return _await("cancel", timeout, given)


@_on_jobs("kill")
@common.timeout_flag
def kill_command(timeout: str | None, **given: Any) -> int:
    """Stop jobs with SIGKILL at once, and wait until they are gone.

    \b
    Example:
      sexton kill --all
    """
    return _await("kill", timeout, given)


@_on_jobs("signal")
@click.option("-s", "--signal", "name", metavar="SIG", required=True, help="A name or number.")
def signal_command(name: str, **given: Any) -> int:
    """Send a signal to the main process of each running job.

    \b
    Example:
      sexton signal -s USR1 7
    """
    with common.service(given["state"]) as client:
        selection = selecting.take(given)
        selecting.check_where(client.ask, selection)
        signalled = client.ask(cp.SignalJobs(selection, units.signal_number("-s", name)))
        if given["as_json"]:
            common.print_json(signalled)
    named = {first for first, last in selection.ranges or () if first == last}
    missed = sorted(named.difference(signalled))
    for job_id in missed[: waiting.MAX_LINES]:
        status.say(f"job {job_id} is not running, or its node is out of reach")
    if not signalled and not missed:
        status.say("none of these jobs is running")
    return status.NOT_DONE if missed else status.OK


@_on_jobs("retry")
@flags.option_flags
def retry_command(state: Endpoint, as_json: bool, **given: Any) -> None:
    """Run jobs that have ended again, as new jobs, and print the new ids.

    Each takes the place of the old job, and jobs that failed for want of it run again too. Without
    ids, jobs that are done are left out. The options that are given replace the old ones.

    \b
    Example:
      sexton retry --group fit --failed --memory 32G
    """
    with common.service(state) as client:
        selection = selecting.take(given)
        del given["every"]
        if selection.ranges is None and not selection.states:
            selection.states = ["failed", "cancelled"]
        selecting.check_where(client.ask, selection)
        query, held = _retry_query(selection, given, Uploader(client.store))
        if query.options and (why := client.ask(cp.Explain(options.largest(query.options), None))):
            status.say(f"each job will wait: it {why}")
        answer = client.ask(query)
        del held
        if as_json:
            common.print_json(answer["jobs"])
        elif answer["jobs"]:
            common.out("\n".join(map(str, answer["jobs"])))
    if count := len(answer["dependants"]):
        status.say(f"also retried {status.plural(count, 'job')} that had failed for want of these")


def _retry_query(
    selection: cp.Selection, option_flags: dict[str, Any], uploader: Uploader
) -> tuple[cp.RetryJobs, object]:
    """Also returns what keeps the files that are to be sent."""
    given = {k: v for k, v in flags.options(option_flags).items() if v or v == ""}
    texts = [(name, given.get(name, "")) for name in flags.PER_INPUT]
    for name, text in (*texts, *(("env", each) for each in given.get("env", {}).values())):
        if found := re.search(r"(?<!\$)\{[\w#%./ -]*\}", text):
            raise ValueError(f"retry fills in no placeholders, but --{name} has {found[0]}")
    if not given:
        return cp.RetryJobs(selection), None
    new, held = options.combine(Options(), given), None
    if "files" in given:
        files, held = uploader.gather(options.paths("--send", given["files"]), new.cwd or b".")
        new = structs.replace(new, files=files)
    changed = tuple(field for name in given for field in _FIELDS.get(name, (name,)))
    return cp.RetryJobs(selection, new, changed), held


@_on_jobs("forget")
@click.option("--older-than", metavar="TIME", help="Only jobs that ended this long ago, as 30d.")
def forget_command(older_than: str | None, **given: Any) -> None:
    """Remove jobs that have ended, with their events, output and results.

    \b
    Example:
      sexton forget --older-than 30d
    """
    with common.service(given["state"]) as client:
        age_s = None if older_than is None else units.seconds("--older-than", older_than)
        selection = selecting.take(given, may_be_all=age_s is not None)
        selecting.check_where(client.ask, selection)
        counts = client.ask(cp.ForgetJobs(selection, age_s))
        if given["as_json"]:
            common.print_json(counts)
            return
    kept = f"; kept {counts['kept']:,} that are live or in housekeeping" if counts["kept"] else ""
    status.say(f"forgot {status.plural(counts['forgotten'], 'job')}{kept}")
