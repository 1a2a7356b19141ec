"""`sexton submit`: hands commands to the service, and prints their ids once they are safe."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Empty, Queue
from typing import Any

import click

from sexton.cli import common, flags, submitting, waiting
from sexton.cli.inputs import InputError
from sexton.cli.output import status
from sexton.cli.preparing import Preparation
from sexton.client.blocking import BlockingClient
from sexton.client.transports.endpoint import Endpoint
from sexton.client.uploads import Uploader
from sexton.model.groups import Span, merged
from sexton.protocol.client import Selection, Submit

_BATCH = 1000
_PRINTED_AT_ONCE = 50_000


@click.command("submit", cls=submitting.AdvisingCommand)
@common.endpoint_flags
@common.json_flag
@click.option("--wait", is_flag=True, help="Then wait for the jobs, and exit as `wait` does.")
@flags.job_flags
def submit_command(
    state: Endpoint, as_json: bool, wait: bool, dry_run: bool, **job_flags: Any
) -> int:
    """Queue a command once for each input, and print the ids.

    It takes the inputs and placeholders of `run`. Jobs get this directory and environment.

    \b
    Examples:
      sexton submit --group sim --range 1-100 -- ./sim {}
      sexton submit --after sim --shell -- 'cat out/* > all.txt'
    """
    if dry_run:
        with status.bad_input(InputError), common.plain_errors():
            if as_json:
                raise ValueError("--dry-run prints lines for a shell, not JSON; drop --json")
            prepared = _prepare(job_flags, state.may_have_remote_nodes())
            submitting.print_commands(prepared.plan, prepared.maker)
        return status.OK
    accepted: list[Span] = []
    with status.bad_input(InputError), common.service(state) as client:
        nodes_elsewhere = state.may_have_remote_nodes()
        prepared = _prepare(job_flags, nodes_elsewhere)
        if not nodes_elsewhere:  # which may have what this machine lacks
            prepared.maker.check_program(prepared.plan.program)
        prepared.link_groups(client.ask)
        if unmet := prepared.unmet_need(client.ask):
            status.say(f"{unmet[0]} will wait: it {unmet[1]}")
        printed: list[int] = []
        try:
            for ids in _submit(client, prepared):
                if wait:
                    accepted += (
                        [(ids[0], ids[-1])] if type(ids) is range else zip(ids, ids, strict=True)
                    )
                if as_json:
                    printed += ids
                for at in () if as_json else range(0, len(ids), _PRINTED_AT_ONCE):
                    common.out("\n".join(map(str, ids[at : at + _PRINTED_AT_ONCE])))
        finally:
            if as_json:
                common.print_json(printed)
        prepared.plan.warn_of_ignored_input()
        if prepared.maker.options.group and not job_flags["group"] and os.isatty(1):
            status.say(f"their group is {prepared.maker.options.group}")
        context = client.place.added_to(prepared.maker.context)
        if prepared.maker.options.fetch and context.host and not (wait or context.cwd_inode):
            status.say("`sexton wait` on this machine brings the files that are fetched")
    if not accepted:
        return status.OK
    return waiting.wait(state, None, Selection(merged(accepted), lenient=True), as_json=False)


def _prepare(job_flags: dict[str, Any], nodes_elsewhere: bool) -> Preparation:
    prepared = Preparation(job_flags, elsewhere=nodes_elsewhere, resumable=False)
    prepared.finish(job_flags, is_group=not prepared.plan.once)
    return prepared


def _submit(client: BlockingClient, prepared: Preparation) -> Iterator[Sequence[int]]:
    maker, uploader = prepared.maker, Uploader(client.store)
    if (whole := prepared.as_range(uploader)) and whole.numbers:
        (first,) = client.submit(maker.context, [whole])
        if isinstance(first, str):
            raise ValueError(f"the jobs were refused: {first}")
        yield range(first, first + whole.numbers.count)
        return
    for submits in _batches(prepared, uploader):
        results = client.submit(maker.context, submits)
        yield [each for each in results if isinstance(each, int)]
        for submit, result in zip(submits, results, strict=True):
            if isinstance(result, str):
                raise ValueError(f"{submit.name} was refused: {result}")


def _batches(prepared: Preparation, uploader: Uploader) -> Iterator[list[Submit]]:
    """Input is read on a thread, so that what a slow pipe has given is not held back."""
    # Each submit comes with what keeps its files.
    queue: Queue[tuple[Submit, object] | Exception | None] = Queue(2 * _BATCH)
    is_quick = prepared.plan.total is not None and prepared.maker.is_plain

    def read() -> None:
        try:
            for item in prepared.plan.items:
                queue.put(prepared.maker.make(item, uploader))
            queue.put(None)
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        batch = [queue.get()]
        with suppress(Empty):
            while len(batch) < _BATCH and isinstance(batch[-1], tuple):
                batch.append(queue.get(block=is_quick))
        if submits := [each[0] for each in batch if isinstance(each, tuple)]:
            yield submits
        if isinstance(batch[-1], Exception):
            raise batch[-1]
        if batch[-1] is None:
            return
