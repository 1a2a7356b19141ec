"""Checks what a node is to offer, as users give it."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from sexton.client import options
from sexton.model import units
from sexton.model.jobs import UNIT
from sexton.model.nodes import DEFAULT_HOOK_TIMEOUT_S, NodeSetup

Hook = str | Sequence[str | os.PathLike[str]] | os.PathLike[str]
_MAX_GPUS = 1024


def _gpus(given: Any) -> tuple[str, ...] | int | None:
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


def _hook(what: str, given: Hook | None) -> tuple[bytes, ...]:
    return tuple(options.argv_of(what, given)) if given else ()


def is_inline(given: bool | None) -> bool:
    if given is None:
        text = os.environ.get("SEXTON_INLINE", "")
        if text not in ("", "0", "1"):
            raise ValueError(f"SEXTON_INLINE is {text!r}, but must be 0 or 1")
        return text == "1"
    if not isinstance(given, bool):
        raise TypeError(f"inline is {given!r}, but must be True or False")
    return given


def check(
    cpus: int | None,
    *,
    name: str | None = None,
    memory: int | str | None = None,
    gpus: Any = None,
    resources: Mapping[str, float | str] | None = None,
    prolog: Hook | None = None,
    housekeeping: Hook | None = None,
    hook_timeout: float | str | None = None,
) -> NodeSetup:
    timeout = DEFAULT_HOOK_TIMEOUT_S if hook_timeout is None else hook_timeout
    return NodeSetup(
        None if name is None else units.label("the node's name", name),
        None if cpus is None else cpus * UNIT,
        None if memory is None else units.size("memory", memory),
        _gpus(gpus),
        options.resources(resources),
        _hook("the prolog", prolog),
        _hook("housekeeping", housekeeping),
        units.seconds("hook_timeout", timeout, zero=False),
        os.getcwdb() if prolog or housekeeping else b"/",
    )
