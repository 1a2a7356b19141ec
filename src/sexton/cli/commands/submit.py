"""`sexton submit`: hands commands to the service, and prints their ids once they are safe."""

import threading
from collections.abc import Iterator
from queue import Queue
from typing import Any

import click

from sexton.cli import common, flags, submitting
from sexton.cli.inputs import InputError, Plan
from sexton.cli.output import status
from sexton.client.blocking import BlockingClient
from sexton.client.commands import SubmitMaker
from sexton.client.uploads import Uploader
from sexton.protocol.client import Explain, Submit
from sexton.store.state_dir import StateDirectory

_BATCH = 1000


@click.command("submit", cls=submitting.AdvisingCommand)
@common.state_flag
@common.json_flag
@flags.job_flags
def submit_command(state: str | None, as_json: bool, dry_run: bool, **job_flags: Any) -> None:
    """Queue a command once for each input, and print the ids.

    It takes the inputs and placeholders of `run`. Jobs get this directory and environment.

    \b
    Examples:
      sexton submit --range 1-100 -- ./sim {}
      sexton submit --after 1-100 --shell -- 'cat out/* > all.txt'
    """
    if dry_run:
        with status.bad_input(InputError), common.plain_errors():
            if as_json:
                raise ValueError("--dry-run prints lines for a shell, not JSON; drop --json")
            submitting.print_commands(*_prepare(job_flags, StateDirectory(state).has("keys.json")))
        return
    with status.bad_input(InputError), common.service(state) as client:
        nodes_elsewhere = client.directory.has("keys.json")
        plan, maker = _prepare(job_flags, nodes_elsewhere)
        if not nodes_elsewhere:  # which may have what this machine lacks
            maker.check_program(plan.program)
        if why := client.ask(Explain(maker.options, None)):
            status.say(f"{'the job' if plan.total == 1 else 'each job'} will wait: it {why}")
        accepted: list[int] = []
        try:
            for ids in _submit(client, maker, plan):
                if as_json:
                    accepted += ids
                elif ids:
                    common.out("\n".join(map(str, ids)))
        finally:
            if as_json:
                common.print_json(accepted)
        plan.warn_of_ignored_input()


def _prepare(job_flags: dict[str, Any], nodes_elsewhere: bool) -> tuple[Plan, SubmitMaker]:
    plan = flags.take_plan(job_flags, elsewhere=nodes_elsewhere)
    return plan, SubmitMaker(flags.options(job_flags), several=not plan.once, resumable=False)


def _submit(client: BlockingClient, maker: SubmitMaker, plan: Plan) -> Iterator[list[int]]:
    """Input is read on a thread, so that what a slow pipe has given is not held back."""
    queue: Queue[Submit | Exception | None] = Queue(2 * _BATCH)
    uploader = Uploader(client.store)

    def read() -> None:
        try:
            for item in plan.items:
                queue.put(maker.make(item, uploader)[0])
            queue.put(None)
        except Exception as error:
            queue.put(error)

    threading.Thread(target=read, daemon=True).start()
    while True:
        batch = [queue.get()]
        while len(batch) < _BATCH and not queue.empty():
            batch.append(queue.get())
        submits = [each for each in batch if isinstance(each, Submit)]
        results = client.submit(maker.context, submits) if submits else []
        yield [each for each in results if isinstance(each, int)]
        for submit, result in zip(submits, results, strict=True):
            if isinstance(result, str):
                raise ValueError(f"{submit.name} was refused: {result}")
        if isinstance(batch[-1], Exception):
            raise batch[-1]
        if batch[-1] is None:
            return
