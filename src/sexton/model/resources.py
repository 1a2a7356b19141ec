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
    warm: int = 0  # with `keep_warm`, which kind of worker it needs
    brings_python: bool = True  # the controller's own machine has its client's interpreter

    def can_load_on(self, python: str, is_local: bool) -> bool:
        return self.python in (None, python) or (is_local and self.brings_python)


class Resources(Struct, eq=False):
    """An amount of each resource."""

    cpus: int
    devices: list[int]  # of each GPU
    counts: dict[str, int]


def need_of(
    options: Options, python: str | None, warm: int = 0, brings_python: bool = True
) -> Requirements:
    if options.actor:  # whose grant covers its calls
        return Requirements(0)
    counts = options.resources + ((("memory", options.memory),) if options.memory else ())
    time_s = options.timeout_s
    where = options.cpus, options.gpus, counts, options.node, options.nodes
    return Requirements(*where, python, time_s, warm, brings_python or python is None)


def offered(info: NodeInfo) -> Resources:
    return Resources(info.cpus, [UNIT] * info.gpus, dict(info.counts))


def copy(supply: Resources) -> Resources:
    return Resources(supply.cpus, supply.devices[:], dict(supply.counts))


def fits(need: Requirements, supply: Resources) -> bool:
    return (
        need.cpus <= supply.cpus
        and (not need.gpus or bool(choose_devices(need, supply)))
        and (not need.counts or all(supply.counts.get(name, 0) >= n for name, n in need.counts))
    )


def choose_devices(need: Requirements, supply: Resources) -> tuple[int, ...]:
    """A fraction goes to the fullest device that has room, which keeps whole ones whole."""
    share, count = min(need.gpus, UNIT), -(-need.gpus // UNIT)
    with_room = sorted((free, index) for index, free in enumerate(supply.devices) if free >= share)
    return tuple(sorted(index for _, index in with_room[:count])) if len(with_room) >= count else ()


def add(supply: Resources, need: Requirements, devices: tuple[int, ...], sign: int) -> None:
    supply.cpus += sign * need.cpus
    for index in devices:
        supply.devices[index] += sign * min(need.gpus, UNIT)
    for name, amount in need.counts:
        supply.counts[name] = supply.counts.get(name, 0) + sign * amount


def is_nonnegative(supply: Resources) -> bool:
    return min([supply.cpus, *supply.devices, *supply.counts.values()]) >= 0


def show(supply: Resources) -> dict[str, float]:
    """In users' units."""
    counts = {name: n if name == "memory" else _number(n) for name, n in supply.counts.items()}
    return {"cpus": _number(supply.cpus), "gpus": _number(sum(supply.devices)), **counts}


def show_need(need: Requirements) -> dict[str, float]:
    return show(Resources(need.cpus, [need.gpus], dict(need.counts)))


def amounts(need: Requirements) -> list[tuple[str, int]]:
    return [("CPUs", need.cpus), *([("GPUs", need.gpus)] if need.gpus else []), *need.counts]


def amount(supply: Resources, name: str) -> int:
    return {"CPUs": supply.cpus, "GPUs": sum(supply.devices)}.get(name, supply.counts.get(name, 0))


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
