"""The commands about nodes and what they hold: `nodes`, `drain`, `housekeeping` and `audit`."""

import time

import click

from sexton.cli import common, ids, selecting
from sexton.cli.output import status, words
from sexton.cli.output.words import JsonView
from sexton.client.blocking import BlockingClient
from sexton.client.offline import RecordsClient
from sexton.model.units import printable, show_size
from sexton.protocol import client as cp


def _use(node: JsonView, name: str) -> str | None:
    total = node["total"].get(name)
    used = round(total - node["free"][name], 4) if total else None
    if name == "memory" and total:
        return f"{show_size(used or 0)}/{show_size(total)}".replace(" ", "")
    return f"{used:.12g}/{total:.12g}" if total else None


def _node_row(node: JsonView) -> list[object]:
    named = [f"{n}={_use(node, n)}" for n in node["total"] if n not in ("cpus", "gpus", "memory")]
    uses = [_use(node, name) for name in ("cpus", "gpus", "memory")]
    return [node["name"], node["state"], *uses, named, node["reason"]]


@click.command("nodes")
@common.with_records
def nodes_command(client: RecordsClient, as_json: bool) -> None:
    """List the nodes, what is in use of each, and what holds it.

    \b
    Example:
      sexton nodes
    """
    nodes = client.ask(cp.ListNodes())
    common.show(as_json, nodes, "NODE STATE CPUS GPUS MEMORY OTHER REASON", _node_row)
    rows = [
        [node["name"], each["job"], each["state"], words.amounts(each["resources"]), each["pids"]]
        for node in nodes
        for each in node["holders"]
    ]
    if rows and not as_json:
        common.out("")
        common.print_table(["NODE", "JOB", "STATE", "HOLDS", "STUCK"], rows)


def _drain(client: BlockingClient, node: str, reason: str | None, as_json: bool) -> None:
    view = client.ask(cp.Drain(printable(node), reason and printable(reason[:1000])))
    if as_json:
        common.print_json(view)
    else:
        status.say(f"node {node} is {view['state']}" + f": {view['reason']}" * bool(view["reason"]))


@click.command("drain")
@click.argument("node")
@click.option("--reason", metavar="TEXT", default="", help="The reason, which `nodes` shows.")
@common.with_client
def drain_command(client: BlockingClient, node: str, reason: str, as_json: bool) -> None:
    """Let a node's jobs finish, and start no more there.

    \b
    Example:
      sexton drain gpu3 --reason 'bad fan'
    """
    _drain(client, node, reason or "drained by its user", as_json)


@click.command("undrain")
@click.argument("node")
@common.with_client
def undrain_command(client: BlockingClient, node: str, as_json: bool) -> None:
    """Let a drained node take jobs again.

    \b
    Example:
      sexton undrain gpu3
    """
    _drain(client, node, None, as_json)


@click.group("housekeeping")
def housekeeping_command() -> None:
    """List or kill the housekeeping that holds nodes."""


@housekeeping_command.command("list")
@common.with_records
def _list_housekeeping(client: RecordsClient, as_json: bool) -> None:
    """List the jobs whose nodes are not all released.

    \b
    Example:
      sexton housekeeping list
    """
    found = client.ask(cp.ListHousekeeping())
    for each in found:
        each["age"] = max(0.0, time.time() - each.pop("since"))

    def row(each: JsonView) -> list[object]:
        nodes = [each[name] for name in ("pending", "held", "released")]
        return [each["job"], words.duration(each["age"]), *nodes]

    common.show(as_json, found, "JOB AGE PENDING HELD RELEASED", row)


@housekeeping_command.command("kill")
@click.argument("target", metavar="[ID|NODE]", required=False)
@click.option("--job", metavar="ID", help="Kill the housekeeping of this job.")
@click.option("--node", metavar="NODE", help="Kill the housekeeping on this node.")
@click.option("--all", "every", is_flag=True, help="Kill all housekeeping.")
@selecting.group_flags
@common.with_client
def _kill_housekeeping(
    client: BlockingClient,
    target: str | None,
    job: str | None,
    node: str | None,
    every: bool,
    group: str | None,
    where: tuple[str, ...],
    as_json: bool,
) -> int:
    """Kill housekeeping, and so release its nodes. They are not drained.

    \b
    Example:
      sexton housekeeping kill gpu3
    """
    if target:
        job, node = (target, node) if target.isdigit() else (job, target)
    if every == bool(job or node or group or where):
        raise ValueError("name a job or a node, or give --all")
    jobs: list[int | None] = [ids.one(job) if job else None]
    if group or where:
        selecting.check_where(
            client.ask, selection := selecting.of([job] if job else (), group, where)
        )
        held = {each["job"] for each in client.ask(cp.ListHousekeeping())}
        jobs = [each["id"] for each in client.jobs(selection) if each["id"] in held]
    queries = (cp.KillHousekeeping(each, node and printable(node)) for each in jobs)
    killed = [each for query in queries for each in client.ask(query)]
    if as_json:
        common.print_json(killed)
    left = [each for each in killed if not each["ended"]]
    for each in left:
        status.say(f"that of job {each['job']} on {each['node']} is stuck, or out of reach")
    if not killed:
        status.say("no such housekeeping is running")
    return status.NOT_DONE if left else status.OK


@click.command("audit")
@click.option("--fix", is_flag=True, help="Mend what can be proven safe to mend.")
@common.with_client
def audit_command(client: BlockingClient, fix: bool, as_json: bool) -> int:
    """Compare the journal, the ledger and each node's processes. The status is 1 on a finding.

    \b
    Example:
      sexton audit --fix
    """
    findings = client.ask(cp.Audit(fix))

    def row(each: JsonView) -> list[object]:
        text = each["text"] + "; fixed" * each["fixed"]
        return [each["kind"], each["node"], each["job"], each["pids"], text]

    common.show(as_json, findings, "FINDING NODE JOB PIDS WHAT", row)
    if not findings and not as_json:
        status.say("the journal, the ledger and the nodes agree")
    return status.NOT_DONE if findings else status.OK
