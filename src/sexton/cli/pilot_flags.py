"""The flags that describe a pilot. On `run`, each begins with --pilot-."""

from collections.abc import Callable
from typing import Any

import click

from sexton.cli.flags import F, pairs

_FLAGS = {
    "nodes": ("N", "The number of nodes.  [default: 1]"),
    "cpus": ("N", "CPUs on each node."),
    "time": ("TIME", "The pilot's time limit."),
    "memory": ("SIZE", "Memory on each node."),
    "gpus": ("N", "GPUs on each node."),
    "resource": ("NAME=N", "A named resource that each node offers."),
    "host": ("HOST", "For ssh: a host, once for each node."),
    "address": ("RAY", "For ray: the cluster's address.  [default: auto]"),
    "setup": ("LINE", "A shell line to run before the agent, such as 'module load x'."),
    "python": ("PATH", "The nodes' Python, if it is not where this one is."),
    "arg": ("ARG", "An argument for sbatch or ssh."),
    "auto": (None, "Request such pilots while jobs wait, and give them back when idle."),
    "max": ("N", "The most automatic pilots at a time.  [default: 1]"),
    "idle": ("TIME", "How long an automatic pilot may be idle.  [default: 60s]"),
}
_REPEATED = ("resource", "host", "setup", "arg")


def pilot_flags(prefix: str) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for name, (metavar, text) in reversed(_FLAGS.items()):
            kind: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
            flag = click.option(
                f"--{prefix}{name}", f"pilot_{name}", multiple=name in _REPEATED, help=text, **kind
            )
            function = flag(function)
        return function

    return decorate


def take(flags: dict[str, Any]) -> dict[str, Any]:
    """Removes them, and returns those that were given, as `Pool.add_pilot` takes them."""
    given = {name: flags.pop(f"pilot_{name}") for name in _FLAGS}
    given["resources"], given["args"] = pairs("--resource", given.pop("resource")), given.pop("arg")
    return {name: value for name, value in given.items() if value or value == ""}
