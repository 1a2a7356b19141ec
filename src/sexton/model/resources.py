"""What a job requires and what a node has, and the arithmetic on them."""

from msgspec import Struct

from sexton.model.jobs import UNIT, Options
from sexton.model.nodes import NodeInfo
from sexton.model.units import show_amount, show_size


class Requirements(
    Struct, array_like=True, omit_defaults=True, gc=False, frozen=True, cache_hash=True
):
    """All of a job's options that decide where it can run."""

    cpus: int
    gpus: int = 0
    counts: tuple[tuple[str, int], ...] = ()
    node: str | None = None
    nodes: int = 1
    python: str | None = None
    time_s: float | None = None


class Resources(Struct, eq=False):
    """An amount of each resource."""

    cpus: int
    devices: list[int]  # of each GPU
    counts: dict[str, int]


def need_of(options: Options, python: str | None) -> Requirements:
    counts = options.resources + ((("memory", options.memory),) if options.memory else ())
    time_s = options.timeout_s
    return Requirements(
        options.cpus, options.gpus, counts, options.node, options.nodes, python, time_s
    )


def offered(info: NodeInfo) -> Resources:
    return Resources(info.cpus, [UNIT] * info.gpus, dict(info.counts))


def copy(available: Resources) -> Resources:
    return Resources(available.cpus, available.devices[:], dict(available.counts))


def fits(need: Requirements, available: Resources) -> bool:
    return (
        need.cpus <= available.cpus
        and (not need.gpus or bool(choose_devices(need, available)))
        and (not need.counts or all(available.counts.get(name, 0) >= n for name, n in need.counts))
    )


def choose_devices(need: Requirements, available: Resources) -> tuple[int, ...]:
    """A fraction goes to the fullest device that has room, which keeps whole ones whole."""
    share, count = min(need.gpus, UNIT), -(-need.gpus // UNIT)
    with_room = sorted(
        (free, index) for index, free in enumerate(available.devices) if free >= share
    )
    return tuple(sorted(index for _, index in with_room[:count])) if len(with_room) >= count else ()


def add(available: Resources, need: Requirements, devices: tuple[int, ...], sign: int) -> None:
    available.cpus += sign * need.cpus
    for index in devices:
        available.devices[index] += sign * min(need.gpus, UNIT)
    for name, amount in need.counts:
        available.counts[name] = available.counts.get(name, 0) + sign * amount


def is_nonnegative(available: Resources) -> bool:
    return min([available.cpus, *available.devices, *available.counts.values()]) >= 0


def show(available: Resources) -> dict[str, float]:
    """In users' units."""
    counts = {name: n if name == "memory" else _number(n) for name, n in available.counts.items()}
    return {"cpus": _number(available.cpus), "gpus": _number(sum(available.devices)), **counts}


def show_need(need: Requirements) -> dict[str, float]:
    return show(Resources(need.cpus, [need.gpus], dict(need.counts)))


def amounts(need: Requirements) -> list[tuple[str, int]]:
    return [("CPUs", need.cpus), *([("GPUs", need.gpus)] if need.gpus else []), *need.counts]


def amount(available: Resources, name: str) -> int:
    return {"CPUs": available.cpus, "GPUs": sum(available.devices)}.get(
        name, available.counts.get(name, 0)
    )


def show_amount_of(name: str, amount: int) -> str:
    return show_size(amount) if name == "memory" else show_amount(amount)


def describe_amount(name: str, amount: int) -> str:
    if name == "memory":
        return f"{show_size(amount)} of memory"
    if name in ("CPUs", "GPUs"):
        return f"{show_amount(amount)} {name[:3] if amount == UNIT else name}"
    return f"{show_amount(amount)} of {name!r}"


def describe(need: Requirements) -> str:
    each = f" on each of {need.nodes} nodes" if need.nodes > 1 else ""
    return ", ".join(describe_amount(*amount) for amount in amounts(need)) + each


def _number(units: int) -> float:
    return units / UNIT if units % UNIT else units // UNIT
