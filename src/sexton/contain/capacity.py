"""What this process may use: what its affinity, its cgroups and its environment allow."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

_KFD_NODES = "/sys/class/kfd/kfd/topology/nodes"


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


def amd_gpus() -> tuple[str, ...]:
    """Those that we may open, as ROCm numbers them. Beside NVIDIA's driver, none is used."""
    found = 0
    with suppress(OSError):
        for node in () if os.path.exists("/dev/nvidiactl") else os.listdir(_KFD_NODES):
            with suppress(OSError, KeyError, ValueError):
                with open(f"{_KFD_NODES}/{node}/properties") as file:
                    properties = dict(line.split() for line in file)
                device = f"/dev/dri/renderD{properties['drm_render_minor']}"
                found += properties["simd_count"] != "0" and os.access(device, os.R_OK | os.W_OK)
    return tuple(map(str, range(found)))


def _listed(variable: str) -> tuple[str, ...] | None:
    """A runtime stops at the first entry that is no device, such as -1 or Slurm's NoDevFiles."""
    if (text := os.environ.get(variable)) is None:
        return None
    return tuple(dict.fromkeys(takewhile(_is_device, map(str.strip, text.split(",")))))


def _visible_among(amd: tuple[str, ...]) -> tuple[str, ...]:
    """HIP's variables count the devices that ROCr's leaves. Slurm may set them all alike."""
    of_rocr, of_hip = _listed("ROCR_VISIBLE_DEVICES"), _listed("HIP_VISIBLE_DEVICES")
    of_hip = _listed("CUDA_VISIBLE_DEVICES") if of_hip is None else of_hip
    devices = amd if of_rocr is None else of_rocr
    if of_hip is None or of_hip == of_rocr:
        return devices
    return tuple(devices[int(at)] for at in of_hip if at.isdigit() and int(at) < len(devices))


def gpus() -> tuple[str, ...]:
    """As CUDA_VISIBLE_DEVICES names them, or for AMD's, ROCR_VISIBLE_DEVICES."""
    if amd := amd_gpus():
        return _visible_among(amd)
    if (visible := _listed("CUDA_VISIBLE_DEVICES")) is not None:
        return visible
    places = (os.path.join(directory, "nvidia-smi") for directory in os.get_exec_path())
    if not (program := next((each for each in places if os.access(each, os.X_OK)), None)):
        return ()
    import subprocess

    # By UUID, as nvidia-smi and CUDA need not number the devices alike.
    query = [program, "--query-gpu=uuid", "--format=csv,noheader"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        done = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
        return tuple(filter(_is_device, map(str.strip, done.stdout.splitlines())))
    return ()
