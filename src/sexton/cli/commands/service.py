"""`up`, `down` and `agent`."""

import os
import re
from typing import Any

import click
from msgspec import structs

from sexton.cli import common, flags
from sexton.cli.output import status
from sexton.client import node_options, service
from sexton.client.blocking import BlockingClient
from sexton.client.transports.endpoint import Endpoint, names_another_service
from sexton.client.transports.launch import check_containment
from sexton.model import units
from sexton.model.nodes import ControllerSettings, NodeSetup
from sexton.protocol.client import EnsureAgent, ListNodes
from sexton.store.state_dir import NoService, StateDirectory

_SHORTEST_LEASE_S = 0.5


def _address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):([0-9]{1,5})", text.strip())
    if not found or int(found[3]) > 65535:
        raise ValueError(f"--listen is {text!r}, but must be HOST:PORT, such as 0.0.0.0:7170")
    return found[1] or found[2], int(found[3])


def _settings(earlier: ControllerSettings | None, **node_flags: Any) -> ControllerSettings:
    """Whatever is not given stays as it was, if the service was never taken down."""
    listen, lease, release_after = map(node_flags.pop, ("listen", "lease", "release_after"))
    shared = flags.pairs("--shared", node_flags.pop("shared"))
    settings = structs.replace(earlier or ControllerSettings(NodeSetup()))
    given = flags.setup(node_flags, least=0)
    names = {"jobs": "cpus", "resource": "resources", "hook_timeout": "hook_timeout_s"}
    fields = [names.get(key, key) for key, value in node_flags.items() if value not in (None, ())]
    if fields:
        fields += ["cwd"] * bool(given.prolog or given.housekeeping)
        changes = {field: getattr(given, field) for field in fields}
        setup = structs.replace(settings.setup or NodeSetup(cpus=0), **changes)
        settings.setup = None if setup.cpus == 0 else setup
    if shared:
        settings.shared = node_options.shared_resources(shared, settings.setup)
    if listen is not None:
        host, port = _address(listen)
        same = settings.listen and settings.listen[0] == host and not port
        settings.listen = settings.listen if same else (host, port)
    if lease is not None:
        settings.lease_s = units.seconds("--lease", lease)
        if settings.lease_s < _SHORTEST_LEASE_S:
            raise ValueError(f"--lease is {lease!r}, but must be at least 0.5s")
    if release_after is not None:
        settings.release_after_s = units.seconds("--release-after", release_after)
    return settings


def _check_unchanged(
    directory: StateDirectory, earlier: ControllerSettings, settings: ControllerSettings
) -> None:
    """A part that runs cannot be set anew, and to pass over a flag would be worse."""
    try:
        nodes = BlockingClient(directory).ask(ListNodes())
    except NoService:
        return
    has_agent = any(node["local"] and node["connected"] for node in nodes)
    if earlier != structs.replace(settings, setup=settings.setup if has_agent else earlier.setup):
        remedy = "to change them, `sexton down` first"
        raise ValueError(f"the service is up with other settings; {remedy}")


def _ensure_up(endpoint: Endpoint, has_settings: bool, as_json: bool) -> None:
    """With only an access file, no controller can be started, but a missing agent can."""
    if has_settings:
        raise ValueError(
            f"`up` takes no settings for {endpoint.title}, which the access file names; "
            "give them on its machine, or start a service here with --state DIR"
        )
    if (report := BlockingClient(endpoint).ask(EnsureAgent())) is None:
        raise ValueError(f"{endpoint.title} is going down; run `sexton up` on its machine")
    if as_json:
        common.print_json(report)
    else:
        status.say(f"up at {endpoint.name}, with pid {report['controller']['pid']}")


@click.command("up")
@common.state_flag
@click.option("--access", metavar="FILE", help="Check on this client.json's service instead.")
@flags.node_flags
@click.option("--listen", metavar="HOST:PORT", help="Admit agents and clients of other machines.")
@click.option("--shared", metavar="NAME=N", multiple=True, help="A resource of the whole service.")
@click.option("--lease", metavar="TIME", help="How long an agent may be silent.  [default: 5m]")
@click.option("--release-after", metavar="TIME", help="Hold a job's clean nodes for the rest.")
@click.option("--foreground", is_flag=True, help="Stay, and go down on SIGTERM or Ctrl-C.")
@common.json_flag
def up_command(
    state: str | None, access: str | None, foreground: bool, as_json: bool, **given: Any
) -> None:
    """Start the service, or whichever part of it is missing.

    With -j 0 it runs no jobs on this machine.

    \b
    Examples:
      sexton up -j 8
      sexton up -j 0 --listen 0.0.0.0:7170
    """
    with common.plain_errors():
        directory = StateDirectory(state)
        if access is not None or (state is None and names_another_service(directory)):
            has_settings = foreground or any(
                each not in (None, (), False) for each in given.values()
            )
            _ensure_up(common.endpoint(state, access), has_settings, as_json)
            return
        earlier = service.last_settings(directory)
        settings = _settings(earlier, **given)
        if earlier and earlier != settings:
            _check_unchanged(directory, earlier, settings)
        if foreground:
            service.up_in_foreground(directory, settings, as_json)
        report = service.up(directory, settings)
        if as_json:
            common.print_json(report)
            return
        address = directory.address()
        host = f" on {address.machine[0]}" if address and not address.runs_here() else ""
        status.say(f"up in {directory.path}, with pid {report['controller']['pid']}{host}")
        if settings.listen:
            status.say(f"agents join with: sexton agent --access {directory.path}/access.json")
        if settings.listen and os.isatty(2):
            status.say(f"clients elsewhere need a copy of {directory.path}/client.json")


@click.command("down")
@common.endpoint_flags
@click.option("--timeout", metavar="TIME", default="30s", help="Kill after TIME.  [default: 30s]")
@common.json_flag
def down_command(state: Endpoint, timeout: str, as_json: bool) -> int:
    """Cancel what runs, and end the service. Queued jobs stay for the next `up`.

    \b
    Example:
      sexton down --timeout 2m
    """
    with common.plain_errors():
        unfinished = service.down(state, units.seconds("--timeout", timeout))
        if as_json:
            common.print_json({"unsettled": unfinished or None})
    if unfinished:
        status.say(f"the service is down, but {unfinished}")
    return status.NOT_DONE if unfinished else status.OK


@click.command("agent")
@click.option("--access", metavar="FILE", required=True, help="The service's access.json.")
@flags.node_flags
@click.option("--spool", metavar="DIR", help="Where results wait.  [default: the user's]")
def agent_command(access: str, spool: str | None, **node_flags: Any) -> None:
    """Offer this machine to a service, in the foreground.

    On SIGTERM or Ctrl-C it cancels its jobs, reports them and leaves.

    \b
    Example:
      sexton agent --access access.json -j 16 --resource licence=2
    """
    from sexton.mains import agent

    with common.plain_errors():
        check_containment(setup := flags.setup(node_flags, least=1))
        agent.remote(access, setup, spool)
