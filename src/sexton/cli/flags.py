"""The flags that say what to run, how, and on which nodes and pilots."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from sexton.cli import ids, inputs
from sexton.client.node_options import node_setup
from sexton.client.options import MAX_WORKERS
from sexton.model import units
from sexton.model.nodes import NodeSetup

F = TypeVar("F", bound=Callable[..., Any])

_INPUTS = [
    click.option("--shell", is_flag=True, help="Run the command through /bin/sh."),
    click.option("--bash", is_flag=True, help="Run the command or --file through bash."),
    click.option("--literal", is_flag=True, help="Leave all braces in the command alone."),
    click.option("--dry-run", is_flag=True, help="Print each command, and run none."),
    click.option("--table", metavar="FILE", help="One job for each row; {column} is its cell."),
    click.option("--comment", metavar="TEXT", help="Skip table rows that begin with TEXT."),
    click.option("--range", "span", metavar="A-B", help="One job for each number from A to B."),
    click.option("--file", metavar="FILE", help="Run each line of FILE as a shell command."),
    click.option("-0", "--null", is_flag=True, help="Values end in NUL, on stdin or in files."),
    click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="-- COMMAND [::: VALUE...]"),
]
# `retry` takes these too.
_OPTIONS = [
    click.option("--name", metavar="TEXT", help="What to call the jobs in messages."),
    click.option("--cpus", metavar="N", help="CPUs that each job holds.  [default: 1]"),
    click.option(
        "--timeout", metavar="TIME", help="Stop a job after 90s, 1:30:00, or 1h then 4h: 1h,4h."
    ),
    click.option("--grace", metavar="TIME", help="Time from SIGTERM to SIGKILL.  [default: 5s]"),
    click.option("--retries", metavar="N", help="Run a job that failed again, up to N times."),
    click.option("--env", metavar="NAME=VALUE", multiple=True, help="Set a variable for jobs."),
    click.option("--cwd", metavar="DIR", help="The directory to run in."),
    click.option("--reentrant", is_flag=True, help="A job that is lost may run again."),
    click.option("--memory", metavar="SIZE", help="Memory that each job holds: 2G, or 2G,8G."),
    click.option("--gpus", metavar="N", help="GPUs that each job holds, or a part of one."),
    click.option("--resource", metavar="NAME=N", multiple=True, help="A named resource to hold."),
    click.option("--priority", metavar="N", help="Higher ones start first.  [default: 0]"),
    click.option("--node", metavar="NAME", help="The one node to run on."),
    click.option("--nodes", metavar="N", help="Start each job on N nodes at once."),
    click.option("--launch", metavar="HOW", help="On each node, or once, for mpirun and srun."),
    click.option("--pin", is_flag=True, help="Bind each job to cores of its own."),
    click.option(
        "--requeue-on", metavar="CODE", multiple=True, help="This status queues it again."
    ),
    click.option("--send", metavar="PATH", multiple=True, help="Copy PATH to each job's node."),
    click.option("--fetch", metavar="PATTERN", multiple=True, help="Bring these files back."),
    click.option("--stdout", metavar="PATH", help="Have the job's node write its stdout here."),
    click.option("--stderr", metavar="PATH", help="Have the job's node write its stderr here."),
    click.option("--max-running", metavar="N", help="Run at most N jobs of the group at once."),
    click.option("--max-fails", metavar="N", help="Cancel the rest once N jobs have failed."),
]
_NEW_JOBS = [
    click.option("--key", metavar="TEXT", help="Skip a job that is live or done under this key."),
    click.option("--group", metavar="NAME", help="Name the jobs' group, or add them to it."),
    click.option("--after", metavar="JOBS", multiple=True, help="Ids or groups to be done first."),
    click.option("--after-any", metavar="JOBS", multiple=True, help="Likewise, ended in any way."),
    click.option("--after-each", metavar="NAME", help="Each job follows its like in this group."),
]
# The options that take placeholders, apart from `env`. A path comes after the directory it is in.
AMOUNTS = ("cpus", "memory", "gpus", "timeout", "priority")
_PATHS = ("stdout", "stderr")
PER_INPUT = ("name", "cwd", *AMOUNTS, *_PATHS)
# For any agent: this machine's, or a pilot's.
_AGENT = [
    click.option("--prolog", metavar="CMD", help="A shell command to run before each attempt."),
    click.option("--housekeeping", metavar="CMD", help="A shell command to run after each one."),
    click.option("--hook-timeout", metavar="TIME", help="Time limit of a hook.  [default: 10m]"),
    click.option("--containment", metavar="KIND", help="subreaper (default), namespace or group."),
]
_NODE = [
    click.option("-j", "--jobs", metavar="N", help="CPUs to offer.  [default: all allowed]"),
    click.option("--name", metavar="NODE", help="The node's name.  [default: the host's]"),
    click.option("--memory", metavar="SIZE", help="Memory to offer.  [default: all allowed]"),
    click.option("--gpus", metavar="N", help="GPUs to offer: a count, or devices as in 0,2."),
    click.option("--resource", metavar="NAME=N", multiple=True, help="A named resource to offer."),
]
_PILOT = {
    "nodes": ("N", "The number of nodes.  [default: 1]"),
    "cpus": ("N", "CPUs on each node."),
    "time": ("TIME", "The pilot's time limit."),
    "margin": ("TIME", "How long before that limit its jobs are told to stop."),
    "memory": ("SIZE", "Memory on each node."),
    "gpus": ("N", "GPUs on each node."),
    "resource": ("NAME=N", "A named resource that each node offers."),
    "host": ("HOST", "For ssh: a host, once for each node."),
    "tunnel": (None, "For ssh: agents reach the controller through the ssh connection."),
    "install": (None, "For ssh: copy sexton to each host, once for each version."),
    "pe": ("NAME", "For gridengine: the parallel environment."),
    "address": ("RAY", "For ray: the cluster's address.  [default: auto]"),
    "setup": ("LINE", "A shell line to run before the agent, such as 'module load x'."),
    "python": ("PATH", "The nodes' Python, if it is not where this one is."),
    "arg": ("ARG", "An argument for sbatch, qsub or ssh."),
    "auto": (None, "Request such pilots while jobs wait, and give them back when idle."),
    "max": ("N", "The most automatic pilots at a time.  [default: 1]"),
    "idle": ("TIME", "How long an automatic pilot may be idle.  [default: 60s]"),
}
_REPEATED = ("resource", "host", "setup", "arg")


def all_of(flags: list[Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for flag in reversed(flags):
            function = flag(function)
        return function

    return decorate


job_flags = all_of([*_INPUTS, *_OPTIONS, *_NEW_JOBS])
option_flags = all_of(_OPTIONS)
agent_flags = all_of(_AGENT)
node_flags = all_of([*_NODE, *_AGENT])


def pairs(flag: str, texts: tuple[str, ...]) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise ValueError(f"{flag} is {text!r}, but must be NAME=VALUE")
    return dict(text.split("=", 1) for text in texts)


def take_plan(flags: dict[str, Any], *, elsewhere: bool) -> inputs.Plan:
    """Removes the input flags. Raises InputError or ValueError."""
    names = ("shell", "bash", "literal", "table", "comment", "span", "file", "null")
    sources = {name: flags.pop(name) for name in names}
    env, cwd = pairs("--env", flags["env"]), flags["cwd"]
    sources |= {"name": flags["name"], "flags": [flags[n] for n in (*AMOUNTS, *_PATHS) if flags[n]]}
    return inputs.plan(flags.pop("words"), **sources, env=env, cwd=cwd, elsewhere=elsewhere)


def options(flags: dict[str, Any]) -> dict[str, Any]:
    """What `take_plan` leaves, as `Pool.options` takes it. Raises ValueError."""
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    if not given["pin"]:
        del given["pin"]
    if "resource" in given:
        given["resources"] = pairs("--resource", given.pop("resource"))
    if any("{%}" in path for path in (*flags["send"], *flags["fetch"])):
        raise ValueError("--send and --fetch are filled in before a job has its {%}; use {#}")
    if "send" in given:
        given["files"] = given.pop("send")
    for name in given.keys() & {"after", "after_any"}:
        given[name] = ids.and_groups(given[name])
    return given | {"env": pairs("--env", flags["env"])}


def take_per_input(given: dict[str, Any], plan: inputs.Plan) -> dict[str, Any]:
    """Removes the options that hold placeholders from what `options` returned."""
    found = {name: plan.placeholders_in(given[name]) for name in PER_INPUT if name in given}
    for name in found.keys() - {"name"}:
        if "{%}" in found[name]:
            raise ValueError(f"--{name} is filled in before a job has its {{%}}; use {{#}}")
    names = [name for name in found if found[name] or (name in _PATHS and found.get("cwd"))]
    env = {name: text for name, text in given["env"].items() if plan.placeholders_in(text)}
    given["env"] = {name: text for name, text in given["env"].items() if name not in env}
    return {name: given.pop(name) for name in names} | {"env": env}


def pilot_flags(prefix: str) -> Callable[[F], F]:
    """On `run`, each begins with --pilot-."""
    flags = []
    for name, (metavar, text) in _PILOT.items():
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
        names = f"--{prefix}{name}", f"pilot_{name}"
        flags.append(click.option(*names, multiple=name in _REPEATED, help=text, **kind))
    return all_of(flags)


def take_pilot(flags: dict[str, Any]) -> dict[str, Any]:
    """Removes the pilot flags. Returns those that were given, as `Pool.add_pilot` takes them."""
    given = {name: flags.pop(f"pilot_{name}") for name in _PILOT}
    given["resources"], given["args"] = pairs("--resource", given.pop("resource")), given.pop("arg")
    return {name: value for name, value in given.items() if value or value == ""}


def cpus(text: str | None, least: int, name: str = "-j") -> int | None:
    return None if text is None else units.count(name, text, least=least, most=MAX_WORKERS)


def setup(flags: dict[str, Any], least: int) -> NodeSetup:
    """From the node flags. Raises ValueError."""
    given: dict[str, Any] = dict(flags, resources=pairs("--resource", flags["resource"]))
    del given["resource"]
    return node_setup(cpus(given.pop("jobs"), least), **given)
