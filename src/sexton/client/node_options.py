"""Checks what a node is to offer, and its hooks, as users give them."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sexton.client.options import argv_of, named_resources
from sexton.contain.containment import containment as containment_named
from sexton.model import units
from sexton.model.jobs import UNIT
from sexton.model.nodes import DEFAULT_HOOK_TIMEOUT_S, NodeSetup

HookCommand = str | Sequence[str | os.PathLike[str]] | os.PathLike[str]

_MAX_GPUS = 1024


def _devices(given: Any) -> tuple[str, ...] | int | None:
    """A count, or the devices: [0, 2] or "0,2"."""
    if isinstance(given, str) and re.search(r",|GPU-|MIG-", given):
        given = [part.strip() for part in given.split(",") if part.strip()]
    if isinstance(given, list | tuple):
        devices = tuple(map(str, given))
        valid = all(re.fullmatch(r"\d+|(GPU|MIG)-[\w/-]+", each) for each in devices)
        if not valid or len(set(devices)) < len(devices) or len(devices) > _MAX_GPUS:
            raise ValueError(f"gpus is {given!r}, but must be a count, or name each device once")
        return devices
    return None if given is None else units.count("gpus", given, most=_MAX_GPUS)


def _hook(what: str, given: HookCommand | None) -> tuple[bytes, ...]:
    return tuple(argv_of(what, given)) if given else ()


def node_setup(
    cpus: int | None,
    *,
    name: str | None = None,
    memory: int | str | None = None,
    gpus: Any = None,
    resources: Mapping[str, float | str] | None = None,
    prolog: HookCommand | None = None,
    housekeeping: HookCommand | None = None,
    hook_timeout: float | str | None = None,
    containment: str | None = None,
) -> NodeSetup:
    timeout = DEFAULT_HOOK_TIMEOUT_S if hook_timeout is None else hook_timeout
    return NodeSetup(
        None if name is None else units.label("the node's name", name),
        None if cpus is None else cpus * UNIT,
        None if memory is None else units.size("memory", memory),
        _devices(gpus),
        named_resources(resources),
        _hook("the prolog", prolog),
        _hook("housekeeping", housekeeping),
        units.seconds("hook_timeout", timeout, zero=False),
        os.getcwdb() if prolog or housekeeping else b"/",
        None if containment is None else containment_named(containment).name,
    )


def shared_resources(given: object, setup: NodeSetup | None) -> tuple[tuple[str, int], ...]:
    shared = named_resources(given, "shared", keeps_zero=True)
    for name in dict(shared).keys() & dict(setup.resources if setup else ()).keys():
        raise ValueError(f"{name!r} cannot be both shared and a resource of this node; choose one")
    return shared
