"""What this process may use: what its affinity, its cgroups and its environment allow."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile


def _numbers(directory: str, name: str) -> list[int]:
    with open(f"{directory}/{name}") as file:
        return list(map(int, file.read().split()))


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
                quota, period = (number for name in names for number in _numbers(directory, name))
                if quota > 0:
                    yield quota / period


def cpus(root: str = "") -> int:
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min([allowed, *map(math.ceil, _quotas(root))])


def memory(root: str = "") -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for directory in _cgroups("memory", root):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits += _numbers(directory, name)
    return min(limits)


def cgroup_tasks(root: str = "") -> int | None:
    """How many processes and threads the cgroups allow, if any says."""
    limits = []
    for directory in _cgroups("pids", root):
        with suppress(OSError, ValueError):  # no such file, or "max"
            limits += _numbers(directory, "pids.max")
    return min(limits, default=None)


def _is_device(name: str) -> bool:
    return name.isdigit() or name.startswith(("GPU-", "MIG-"))


def gpus() -> tuple[str, ...]:
    """As CUDA_VISIBLE_DEVICES names them."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA stops at the first entry that is no device, such as -1 or Slurm's NoDevFiles.
        return tuple(dict.fromkeys(takewhile(_is_device, map(str.strip, visible.split(",")))))
    import shutil  # every keeper comes here, and this is slow to import

    if not (program := shutil.which("nvidia-smi")):
        return ()
    import subprocess

    # By UUID, as nvidia-smi and CUDA need not number the devices alike.
    query = [program, "--query-gpu=uuid", "--format=csv,noheader"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        done = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
        return tuple(filter(_is_device, map(str.strip, done.stdout.splitlines())))
    return ()
