"""How many CPUs this process may use: what its affinity and its cgroups allow."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress


def _words(path: str) -> list[str]:
    with open(path) as file:
        return file.read().split()


def _cgroups(controller: str, root: str) -> Iterator[str]:
    """The directories of this process's cgroup and all above it, in version 1 and in version 2."""
    with suppress(OSError), open(f"{root}/proc/self/cgroup", errors="replace") as file:
        for line in file:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            if not controllers or controller in controllers.split(","):
                # In a container the top of the mount is the cgroup, and the rest does not exist.
                parts = path.rstrip("/").split("/")
                for depth in range(len(parts), 0, -1):
                    yield f"{root}/sys/fs/cgroup/{controllers}{'/'.join(parts[:depth])}"


def _quotas(root: str) -> Iterator[float]:
    for directory in _cgroups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = (
                    int(word) for name in names for word in _words(f"{directory}/{name}")
                )
                if quota > 0:
                    yield quota / period


def cpus(root: str = "") -> int:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, _quotas(root))])
