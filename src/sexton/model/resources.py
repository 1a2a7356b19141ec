"""Arithmetic on resources."""

from sexton.core.state import Stock
from sexton.model.jobs import UNIT, Options
from sexton.model.nodes import Offer
from sexton.model.records import Need
from sexton.model.units import show_amount, show_size


def need_of(options: Options, python: str | None) -> Need:
    counts = options.resources + ((("memory", options.memory),) if options.memory else ())
    time_s = options.timeout_s
    return Need(options.cpus, options.gpus, counts, options.node, options.nodes, python, time_s)


def offered(offer: Offer) -> Stock:
    return Stock(offer.cpus, [UNIT] * offer.gpus, dict(offer.counts))


def copy(stock: Stock) -> Stock:
    return Stock(stock.cpus, stock.devices[:], dict(stock.counts))


def fits(need: Need, stock: Stock) -> bool:
    return (
        need.cpus <= stock.cpus
        and (not need.gpus or bool(choose_devices(need, stock)))
        and (not need.counts or all(stock.counts.get(name, 0) >= n for name, n in need.counts))
    )


def choose_devices(need: Need, stock: Stock) -> tuple[int, ...]:
    """A fraction goes to the fullest device that has room, which keeps whole ones whole."""
    share, count = min(need.gpus, UNIT), -(-need.gpus // UNIT)
    roomy = sorted((free, index) for index, free in enumerate(stock.devices) if free >= share)
    return tuple(sorted(index for _, index in roomy[:count])) if len(roomy) >= count else ()


def add(stock: Stock, need: Need, devices: tuple[int, ...], sign: int) -> None:
    stock.cpus += sign * need.cpus
    for index in devices:
        stock.devices[index] += sign * min(need.gpus, UNIT)
    for name, amount in need.counts:
        stock.counts[name] = stock.counts.get(name, 0) + sign * amount


def is_solvent(stock: Stock) -> bool:
    return min([stock.cpus, *stock.devices, *stock.counts.values()]) >= 0


def show(stock: Stock) -> dict[str, float]:
    """In users' units."""
    counts = {name: n if name == "memory" else _number(n) for name, n in stock.counts.items()}
    return {"cpus": _number(stock.cpus), "gpus": _number(sum(stock.devices)), **counts}


def show_need(need: Need) -> dict[str, float]:
    return show(Stock(need.cpus, [need.gpus], dict(need.counts)))


def amounts(need: Need) -> list[tuple[str, int]]:
    return [("CPUs", need.cpus), *([("GPUs", need.gpus)] if need.gpus else []), *need.counts]


def amount(stock: Stock, name: str) -> int:
    return {"CPUs": stock.cpus, "GPUs": sum(stock.devices)}.get(name, stock.counts.get(name, 0))


def show_amount_of(name: str, amount: int) -> str:
    return show_size(amount) if name == "memory" else show_amount(amount)


def words(name: str, amount: int) -> str:
    if name == "memory":
        return f"{show_size(amount)} of memory"
    if name in ("CPUs", "GPUs"):
        return f"{show_amount(amount)} {name[:3] if amount == UNIT else name}"
    return f"{show_amount(amount)} of {name!r}"


def all_of(need: Need) -> str:
    each = f" on each of {need.nodes} nodes" if need.nodes > 1 else ""
    return ", ".join(words(*amount) for amount in amounts(need)) + each


def _number(units: int) -> float:
    return units / UNIT if units % UNIT else units // UNIT
