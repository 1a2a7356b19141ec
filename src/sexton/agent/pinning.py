"""Chooses the cores of pinned jobs. The ledger has made sure that enough of them are free."""

import os
import socket
import sys
from contextlib import suppress
from typing import NamedTuple

from msgspec import structs

from sexton.model.jobs import Options
from sexton.model.resources import cores_for, whole_cpus
from sexton.protocol.agent import Assign

# The numbers of a pinned job's CPUs, with commas.
PINNED = b"SEXTON_PINNED"
_SYSTEM = "/sys/devices/system"


class Core(NamedTuple):
    numa_node: int
    cpus: tuple[int, ...]  # its hardware threads that we may use


def _read_list(path: str) -> list[int]:
    """Such as 0-3,8. Empty if the kernel does not say."""
    with suppress(OSError, ValueError), open(path) as file:
        spans = [list(map(int, each.split("-"))) for each in file.read().split(",")]
        return [number for span in spans for number in range(span[0], span[-1] + 1)]
    return []


def find_cores(allowed: set[int], system: str = _SYSTEM) -> list[Core]:
    nodes = _read_list(f"{system}/node/online")
    numa = {cpu: n for n in nodes for cpu in _read_list(f"{system}/node/node{n}/cpulist")}
    cores, left = [], set(allowed)
    for cpu in sorted(allowed):
        if cpu in left:
            siblings = _read_list(f"{system}/cpu/cpu{cpu}/topology/thread_siblings_list")
            threads = left.intersection([cpu, *siblings])
            cores.append(Core(numa.get(cpu, 0), tuple(sorted(threads))))
            left -= threads
    return cores


def choose(free: list[Core], count: int) -> list[Core]:
    """In the fullest NUMA node that has room, or else in as few as can be."""
    nodes: dict[int, list[Core]] = {}
    for core in free:
        nodes.setdefault(core.numa_node, []).append(core)
    if with_room := [each for each in nodes.values() if len(each) >= count]:
        return min(with_room, key=len)[:count]
    return [core for each in sorted(nodes.values(), key=len, reverse=True) for core in each][:count]


def pinned_cpus(options: Options) -> tuple[int, ...]:
    """Of an assignment that `Cores.take` has returned."""
    return tuple(map(int, dict(options.env)[PINNED].split(b","))) if options.pin else ()


def _claim(core: Core) -> socket.socket | None:
    """Tells other agents on this machine that the core is taken. The claim ends with us."""
    with suppress(OSError):
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.bind(f"\0sexton-core-{core.cpus[0]}")
        except OSError:
            sock.close()
        else:
            return sock
    return None


class Cores:
    def __init__(self) -> None:
        self._all = find_cores(os.sched_getaffinity(0)) if sys.platform == "linux" else []
        self.count = len(self._all)
        self.threads = min((len(core.cpus) for core in self._all), default=1)
        self._taken: dict[int, dict[Core, socket.socket | None]] = {}  # by lane

    def take(self, assign: Assign) -> Assign:
        """Names the CPUs in its environment. A lane keeps its cores until `give_back`."""
        lane = assign.follows or assign.lane
        if lane not in self._taken:
            self._taken[lane] = self._choose(cores_for(whole_cpus(assign.options), self.threads))
        cpus = sorted(cpu for core in self._taken[lane] for cpu in core.cpus)
        env = dict(assign.options.env) | {PINNED: b",".join(b"%d" % cpu for cpu in cpus)}
        return structs.replace(assign, options=structs.replace(assign.options, env=(*env.items(),)))

    def _choose(self, count: int) -> dict[Core, socket.socket | None]:
        """Those of another agent's jobs are used only if there are no others."""
        ours = {core for cores in self._taken.values() for core in cores}
        free = [core for core in self._all if core not in ours]
        claims: dict[Core, socket.socket | None] = {}
        unclaimed = list(free)
        while len(unclaimed) >= count:
            chosen = choose(unclaimed, count)
            claims |= {core: _claim(core) for core in chosen if core not in claims}
            unclaimed = [core for core in unclaimed if claims.get(core, True)]
            if all(claims[core] for core in chosen):
                break
        else:
            chosen = unclaimed + choose(
                [c for c in free if c not in unclaimed], count - len(unclaimed)
            )
        for core, claim in claims.items():
            if claim and core not in chosen:
                claim.close()
        return {core: claims.get(core) for core in chosen or self._all}

    def give_back(self, lane: int) -> None:
        for claim in filter(None, self._taken.pop(lane, {}).values()):
            claim.close()
