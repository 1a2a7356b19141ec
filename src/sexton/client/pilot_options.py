"""Checks the options of a pilot, as users give them."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from sexton.client.node_options import HookCommand, node_setup
from sexton.client.options import MAX_WORKERS, check_size, os_text
from sexton.contain import spawn
from sexton.contain.containment import MARK_PREFIX
from sexton.model import units
from sexton.model.pilots import PilotSpec

_MAX_AUTO_PILOTS = 1000
_OF_ONE_ENGINE = {"tunnel": "ssh", "install": "ssh", "pe": "gridengine"}


class PilotKeywords(TypedDict, total=False):
    nodes: int
    cpus: int
    time: float | str
    memory: int | str
    gpus: int
    resources: Mapping[str, float]
    hosts: str | Iterable[str]
    host: str | Iterable[str]
    address: str
    args: Iterable[str]
    setup: str | Iterable[str]
    python: str
    prolog: HookCommand
    housekeeping: HookCommand
    hook_timeout: float | str
    containment: str
    auto: bool
    max: int
    idle: float | str
    margin: float | str
    tunnel: bool
    install: bool
    pe: str


def _texts(what: str, given: Any) -> list[bytes]:
    single = isinstance(given, str | bytes) or not isinstance(given, Iterable)
    texts = [os_text(what, each) for each in ([given] if single else given)]
    check_size(what, texts)
    return texts


def _hosts(engine: str, given: Mapping[str, Any]) -> list[str]:
    named = [*_texts("a host", given.get("hosts", ())), *_texts("a host", given.get("host", ()))]
    hosts = [os.fsdecode(each).strip() for each in named]
    if engine in ("gridengine", "here", "ssh"):  # Slurm has lists of its own, such as n[1,3]
        hosts = [part for each in hosts for part in re.split(r"\s*,\s*", each)]
    for host in hosts:
        if not re.fullmatch(r"[^\s-]\S*", host) or not host.isprintable():
            raise ValueError(f"{host!r} is no host name")
    if engine == "ssh" and not hosts:
        raise ValueError("an ssh pilot needs at least one host")
    if hosts and engine in ("local", "ray"):
        raise ValueError(f"a {engine} pilot takes no hosts")
    return hosts


def _check_engine_takes(engine: str, given: Mapping[str, Any]) -> None:
    for name, only in _OF_ONE_ENGINE.items():
        if given.get(name) and engine != only:
            raise ValueError(f"{name} is for the engine {only}, and not for {engine}")


def _warn_of_bare_time(time: object, time_s: float) -> None:
    """Slurm reads a time with a colon or a dash as we do."""
    if isinstance(time, int | float) or re.fullmatch(r"\s*[\d.]+\s*", str(time)):
        warnings.warn(
            f"a time of {time_s:g} means {time_s:g} seconds here, and not minutes as in sbatch; "
            f"write {time_s:g}m for minutes, or {time_s:g}s",
            RuntimeWarning,
            stacklevel=5,
        )


def pilot_spec(engine: str, given: Mapping[str, Any]) -> PilotSpec:
    """Raises ValueError or TypeError."""
    from sexton import engines

    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() - PilotKeywords.__annotations__.keys():
        known = ", ".join(PilotKeywords.__annotations__)
        raise TypeError(f"{name!r} is no option of a pilot; they are {known}")
    if not isinstance(engine, str) or not engines.is_known(engine):
        raise ValueError(f"there is no engine {engine!r}; there are {', '.join(engines.names())}")
    hosts = _hosts(engine, given)
    nodes = units.count("nodes", given.get("nodes", len(hosts) or 1), least=1, most=MAX_WORKERS)
    if engine == "ssh" and nodes != len(hosts):
        rule = f"an ssh pilot has one for each of its {len(hosts)} hosts"
        raise ValueError(f"nodes is {nodes}, but {rule}")
    if "address" in given and engine in ("gridengine", "here", "local", "slurm", "ssh"):
        raise ValueError(f"a {engine} pilot takes no address")
    if not given.get("auto") and given.keys() & {"max", "idle"}:
        raise ValueError("max and idle are for a pilot with auto")
    _check_engine_takes(engine, given)
    time_s = units.seconds("time", given["time"], zero=False) if "time" in given else None
    margin_s = units.seconds("margin", given["margin"], zero=False) if "margin" in given else None
    if time_s and margin_s and margin_s >= time_s:
        raise ValueError(
            f"margin is {margin_s:g} s, which leaves nothing of the pilot's time of {time_s:g} s; "
            "give it more time, or a shorter margin"
        )
    shared = ("memory", "resources", "prolog", "housekeeping", "hook_timeout", "containment")
    agent = node_setup(
        units.count("cpus", given["cpus"], least=1, most=MAX_WORKERS) if "cpus" in given else None,
        gpus=units.count("gpus", given["gpus"]) if "gpus" in given else None,
        **{name: given[name] for name in shared if name in given},
    )
    if "python" in given:
        command = [os_text("python", given["python"]), b"-P", b"-m", b"sexton.mains.pilot"]
    else:
        command = list(map(os.fsencode, spawn.argv(spawn.PILOT_GUARD)))
    request = PilotSpec(
        engine,
        nodes,
        time_s,
        agent,
        hosts,
        units.printable(str(given["address"])) if "address" in given else None,
        _texts("an argument", given.get("args", ())),
        _texts("a set-up line", given.get("setup", ())),
        command,
        "{}.{}".format(*sys.version_info),
        {k: v for k, v in os.environb.items() if not k.startswith(MARK_PREFIX.encode())},
        os.getcwdb(),
        bool(given.get("auto")),
        units.count("max", given.get("max", 1), least=1, most=_MAX_AUTO_PILOTS),
        units.seconds("idle", given.get("idle", 60)),
        "python" not in given,
        margin_s,
        bool(given.get("tunnel")),
        bool(given.get("install")),
        units.label("pe", given["pe"]) if "pe" in given else None,
    )
    if engine == "here":
        from sexton.engines import here

        here.take_allocation(request, nodes if "nodes" in given else None)
    if time_s and "slurm" in (engine, request.held and request.held.engine):
        _warn_of_bare_time(given["time"], time_s)
    return request
