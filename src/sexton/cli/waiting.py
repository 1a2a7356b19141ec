"""Waits for jobs, after stopping them or not, and says which did not end well."""

from collections.abc import Iterator
from itertools import islice

from msgspec import structs

from sexton.cli import common, selecting
from sexton.cli.output import status, words
from sexton.client.blocking import Ask, list_jobs
from sexton.client.transports.endpoint import Endpoint
from sexton.model.jobs import STATES
from sexton.protocol import client as cp
from sexton.protocol.agent import StopMode

MAX_LINES = 10


def wait(state: Endpoint, timeout: str | None, selection: cp.Selection, as_json: bool) -> int:
    """Each input counts by its latest job."""
    selection = structs.replace(selection, by_input=True)
    with common.records(state, timeout, persists=True) as client:
        selecting.check_where(client.ask, selection)
        answer = client.ask(cp.AwaitJobs(selection, None, timeout is not None))
        client.clear_deadline()
        if selection.ranges is None:  # not those that were submitted meanwhile
            selection.ranges, selection.lenient = [(1, answer["last"])], True
        lacks_files = _report_fetched(client.take_fetched(selection))
        if as_json:
            common.print_array(client.jobs(selection))
        is_bad = _report_stuck(client.ask, answer["stuck"]) or _report_failures(
            client.ask, selection
        )
    return status.NOT_DONE if is_bad or lacks_files else status.OK


def stop(
    state: Endpoint, timeout: str | None, selection: cp.Selection, mode: StopMode, as_json: bool
) -> int:
    with common.service(state, timeout, persists=True) as client:
        selecting.check_where(client.ask, selection)
        # While the journal cannot be written, jobs die but do not become final.
        probe = cp.AwaitJobs(cp.Selection([]), mode)
        answer = client.ask(cp.AwaitJobs(selection, mode, timeout is not None), probe=probe)
        client.deadline = None
        _report_fetched(client.take_fetched(cp.Selection(answer["live"], lenient=True)))
        if as_json:
            touched = cp.Selection(answer["live"], lenient=True)
            common.print_array(client.jobs(selection if selection.ranges else touched))
        return status.NOT_DONE if _report_stuck(client.ask, answer["stuck"]) else status.OK


def _report_fetched(left: Iterator[tuple[cp.Fetched, str]]) -> bool:
    """Returns whether any files are missing that were to come to this machine."""
    count, has_failed = 0, False
    for count, (fetched, error) in enumerate(left, 1):
        has_failed |= bool(error)
        if count <= MAX_LINES:
            elsewhere = f"what it fetched is kept for `sexton wait {fetched.job}` on {fetched.host}"
            status.say(f"job {fetched.job}: {error or elsewhere}")
    if count > MAX_LINES:
        status.say(f"and so for {status.plural(count - MAX_LINES, 'more job')}")
    return has_failed


def _report_stuck(ask: Ask, stuck: list[int]) -> bool:
    for job_id in stuck[:MAX_LINES]:
        pids = ", ".join(map(str, ask(cp.ShowJob(job_id))["pids"]))
        status.say(f"job {job_id} is stuck: SIGKILL did not end pid {pids}")
    return bool(stuck)


def _report_failures(ask: Ask, selection: cp.Selection) -> bool:
    """One that is live has only just been retried."""
    selection.states = selection.states or [state for state in STATES if state != "done"]
    bad = list(islice(list_jobs(ask, selection), MAX_LINES + 1))
    for job in bad[:MAX_LINES]:
        error = f": {job['error']}" if job["error"] else ""
        status.say(f"job {job['id']} ({job['name']}): {words.state(job)}{error}")
    if len(bad) > MAX_LINES:
        status.say("and more; see `sexton list --only failed,cancelled`")
    return bool(bad)
