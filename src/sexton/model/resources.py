"""What a job requires and what a node has, and the arithmetic on them."""

from collections.abc import Container

from msgspec import Struct

from sexton.model.jobs import DEFAULT_GRACE_S, UNIT, Options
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
    shared: tuple[tuple[str, int], ...] = ()  # once for the job, however many nodes it has
    pinned: int = 0  # whole CPUs, which stay its own even while it lends
    one_pilot: bool = False  # its nodes must all be of one
    grace_s: float = 0.0  # only if it is longer than the default, which every margin covers
    brings_python: bool = True  # the controller's own machine has its client's interpreter

    def can_load_on(self, python: str, is_local: bool) -> bool:
        return self.python in (None, python) or (is_local and self.brings_python)

    def lasts_s(self, sure_grace_s: float) -> float:
        """How long before a node's last start it must start, to have its timeout and its grace."""
        return (self.time_s or 0) + max(0, self.grace_s - sure_grace_s)

    def describe_time(self) -> str:
        parts = (self.time_s, "timeout"), (self.grace_s, "grace")
        return " and ".join(f"{time_s:g} s for its {what}" for time_s, what in parts if time_s)


class Resources(Struct, eq=False):
    """An amount of each resource."""

    cpus: int
    devices: list[int]  # of each GPU
    counts: dict[str, int]
    cores: int = 0
    threads: int = 1  # of each core


def need_of(
    options: Options,
    python: str | None,
    warm: int = 0,
    shared: Container[str] = (),
    brings_python: bool = True,
) -> Requirements:
    """`shared` names the resources that belong to no node."""
    if options.actor:  # whose grant covers its calls
        return Requirements(0)
    counts = tuple(each for each in options.resources if each[0] not in shared)
    return Requirements(
        options.cpus,
        options.gpus,
        counts + ((("memory", options.memory),) if options.memory else ()),
        options.node,
        options.nodes,
        python,
        options.timeout_s,
        warm,
        tuple(each for each in options.resources if each[0] in shared),
        whole_cpus(options) if options.pin else 0,
        options.starts_once and options.nodes > 1,
        options.grace_s if options.grace_s > DEFAULT_GRACE_S else 0.0,
        brings_python or python is None,
    )


def whole_cpus(options: Options) -> int:
    return -(-options.cpus // UNIT)


def cores_for(pinned: int, threads: int) -> int:
    return -(-pinned // threads)


def offered(info: NodeInfo) -> Resources:
    return Resources(info.cpus, [UNIT] * info.gpus, dict(info.counts), info.cores, info.threads)


def copy(supply: Resources) -> Resources:
    devices, counts = supply.devices[:], dict(supply.counts)
    return Resources(supply.cpus, devices, counts, supply.cores, supply.threads)


def fits(need: Requirements, supply: Resources) -> bool:
    return (
        need.cpus <= supply.cpus
        and (not need.gpus or bool(choose_devices(need, supply)))
        and (not need.counts or all(supply.counts.get(name, 0) >= n for name, n in need.counts))
        and (not need.pinned or need.pinned <= supply.cores * supply.threads)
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
    if need.pinned:
        supply.cores += sign * cores_for(need.pinned, supply.threads)


def is_nonnegative(supply: Resources) -> bool:
    return min([supply.cpus, supply.cores, *supply.devices, *supply.counts.values()]) >= 0


def show(supply: Resources) -> dict[str, float]:
    """In users' units."""
    counts = {name: n if name == "memory" else number(n) for name, n in supply.counts.items()}
    return {"cpus": number(supply.cpus), "gpus": number(sum(supply.devices)), **counts}


def show_need(need: Requirements) -> dict[str, float]:
    return show(Resources(need.cpus, [need.gpus], dict(need.counts + need.shared)))


def amounts(need: Requirements) -> list[tuple[str, int]]:
    """On each of its nodes."""
    unusual = ("GPUs", need.gpus), ("pinned CPUs", need.pinned * UNIT)
    return [("CPUs", need.cpus), *(each for each in unusual if each[1]), *need.counts]


def amount(supply: Resources, name: str) -> int:
    pinned = supply.cores * supply.threads * UNIT
    built_in = {"CPUs": supply.cpus, "GPUs": sum(supply.devices), "pinned CPUs": pinned}
    return built_in.get(name, supply.counts.get(name, 0))


def show_amount_of(name: str, amount: int) -> str:
    return show_size(amount) if name == "memory" else show_amount(amount)


def describe_amount(name: str, amount: int) -> str:
    if name == "memory":
        return f"{show_size(amount)} of memory"
    if name in ("CPUs", "GPUs", "pinned CPUs"):
        return f"{show_amount(amount)} {name[:-1] if amount == UNIT else name}"
    return f"{show_amount(amount)} of {name!r}"


def describe(need: Requirements) -> str:
    each = f" on each of {need.nodes} nodes" if need.nodes > 1 else ""
    return ", ".join(describe_amount(*amount) for amount in amounts(need)) + each


def number(units: int) -> float:
    return units / UNIT if units % UNIT else units // UNIT
