"""The commands about Python workers: `workers`, `worker` and `resize`."""

import click

from sexton.cli import common, flags
from sexton.cli.output import status
from sexton.cli.output.words import JsonView
from sexton.client.blocking import BlockingClient
from sexton.client.offline import RecordsClient
from sexton.model.jobs import UNIT
from sexton.model.units import printable
from sexton.protocol import client as cp
from sexton.store.state_dir import StateDirectory


@click.command("workers")
@common.with_records
def workers_command(client: RecordsClient, as_json: bool) -> None:
    """List the Python workers of every node.

    \b
    Example:
      sexton workers
    """

    def row(each: JsonView) -> list[object]:
        origin = "external" if each["external"] else None
        return [each["id"], each["node"], each["pid"], each["state"], each["job"], origin]

    common.show(as_json, client.ask(cp.ListWorkers()), "ID NODE PID STATE JOB ORIGIN", row)


@click.command("worker")
@common.state_flag
@click.option("--spool", metavar="DIR", help="Serve the `sexton agent` that has this spool.")
def worker_command(state: str | None, spool: str | None) -> None:
    """Offer one worker, with this Python and its packages, to the agent on this machine.

    It ends with that agent, or on SIGTERM or Ctrl-C.

    \b
    Example:
      python -m cProfile -o calls.prof -m sexton worker
    """
    from sexton.mains import worker

    with common.plain_errors():
        directory = StateDirectory(state)
        address = directory.agent_socket(spool)
        if address is None:
            path = spool or directory.path
            raise ValueError(f"no agent of {path} runs on this machine; start one with `sexton up`")
        try:
            worker.main(address)
        except ConnectionError as error:
            raise ValueError(f"the agent did not take this worker: {error}") from None


@click.command("resize")
@click.argument("node")
@click.argument("cpus", metavar="N")
@common.with_client
def resize_command(client: BlockingClient, node: str, cpus: str, as_json: bool) -> None:
    """Change how many CPUs a node offers. No running job is harmed.

    \b
    Example:
      sexton resize lab1 8
    """
    count = flags.cpus(cpus, least=0, name="N") or 0
    view = client.ask(cp.Resize(printable(node), count * UNIT))
    if as_json:
        common.print_json(view)
    elif view["total"]["cpus"] != count:
        status.say(f"node {node} shrinks as its jobs end")
