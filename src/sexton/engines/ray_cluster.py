"""How a Ray pilot's driver joins its cluster, and gets room there."""

import os
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from sexton.engines import EngineError
from sexton.model import units

# A cluster that has no autoscaler may still have nodes on their way.
_WAIT_FOR_NODES_S = 30.0
_CHECK_S = 1.0
_SMALLEST_OBJECT_STORE = 80 << 20


def _own_address_towards(address: str) -> str | None:
    """If it is HOST:PORT. Raises EngineError at once, where Ray would try for minutes."""
    if not (found := re.fullmatch(r"([\w.-]+):([0-9]{1,5})", address)):
        return None
    try:
        with socket.create_connection((found[1], int(found[2]))) as sock:
            return str(sock.getsockname()[0])
    except (OSError, OverflowError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise EngineError(f"no Ray cluster answered at {address}: {cause}") from None


def _has_node_here(ray: Any, address: str) -> bool:
    with suppress(AttributeError, TypeError):  # a Ray that cannot tell is left to try
        if not (here := import_module("ray._private.services").find_node_ids()):
            return False
        nodes = ray._raylet.GcsClient(address=address).get_all_node_info()
        return any(node.hex() in here for node in nodes)
    return True


def _start_empty_node(address: str, own_address: str) -> Any:
    """`ray start` would leave it running after a killed driver. This way it dies with us."""
    parameters = import_module("ray._private.parameter").RayParams(
        gcs_address=address,
        node_ip_address=own_address,
        num_cpus=0,
        num_gpus=0,
        memory=0,
        object_store_memory=_SMALLEST_OBJECT_STORE,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=False,
    )
    node_class = import_module("ray._private.node").Node
    return node_class(parameters, head=False, shutdown_at_exit=False, spawn_reaper=True)


def connect(address: str, at_exit: list[Callable[[], None]]) -> Any:
    """Returns the module `ray`. A driver needs a node on its machine, so it may bring its own."""
    own_address = _own_address_towards(address)
    # Under `uv run`, Ray would upload the directory and build an environment for each actor.
    os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
    ray: Any = import_module("ray")
    options = {}
    if own_address and not _has_node_here(ray, address):
        node = _start_empty_node(address, own_address)
        at_exit.append(lambda: node.kill_all_processes(check_alive=False, wait=True))
        options["_node_ip_address"] = own_address
    ray.init(address=address, log_to_driver=False, logging_level="ERROR", **options)
    return ray


def _room(ray: Any, bundle: dict[str, int]) -> list[float]:
    offers = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [min(offer.get(key, 0) // amount for key, amount in bundle.items()) for offer in offers]


def _cannot_grow(ray: Any) -> bool:
    """Only if that is certain. Where no autoscaler made them, Ray names each node's type for it."""
    with suppress(Exception):  # these are Ray's own affairs, and differ by version
        get = import_module("ray.experimental.internal_kv")._internal_kv_get
        if get(b"__autoscaler_v2_enabled", namespace=b"__autoscaler") == b"1":
            address = ray.get_runtime_context().gcs_address
            status = import_module("ray.autoscaler.v2.sdk").get_cluster_status(address)
            return not any(node.instance_id for node in (*status.active_nodes, *status.idle_nodes))
        report = get(b"__autoscaling_status").decode()
        return any(f'"node_{node["NodeID"]}"' in report for node in ray.nodes())
    return False


def reserve(
    ray: Any, name: str, bundle: dict[str, int], count: int, note: Callable[[str], None]
) -> Any:
    """Returns a placement group that is ready. While it waits, the autoscaler sees it as demand."""
    variable = "SEXTON_RAY_TIMEOUT"
    deadline = time.monotonic() + units.seconds(variable, os.getenv(variable) or _WAIT_FOR_NODES_S)
    spread = "STRICT_SPREAD" if sum(map(bool, _room(ray, bundle))) >= count else "SPREAD"
    group = ray.util.placement_group([bundle] * count, spread, name)
    ready = group.ready()
    while not ray.wait([ready], timeout=_CHECK_S)[0]:
        if (room := sum(_room(ray, bundle))) >= count:
            note(f"it waits until Ray has {count} of {bundle} free")
            continue
        lack = f"the cluster could hold {room:g} of {bundle}, not {count}"
        if time.monotonic() > deadline and _cannot_grow(ray):
            raise EngineError(f"{lack}, and has no autoscaler; ask for less, or add nodes")
        note(f"it waits for Ray to add nodes: {lack}")
    ray.get(ready)
    note("")
    return group
