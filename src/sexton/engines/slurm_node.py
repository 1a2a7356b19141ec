"""What a process learns from the Slurm allocation that it runs in. See `enclosing.py`."""

import os
import re
import time

from sexton.engines.queries import ask, number
from sexton.model.jobs import UNIT
from sexton.model.nodes import NodeSetup

ENGINE = "slurm"
STARTERS: tuple[str, ...] = ("slurmstepd", "salloc")
_DEFAULT_KILL_WAIT_S = 30.0
_SETTINGS = (b"SLURM_CONF", b"SLURM_JWT")


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID") or None


def describes_job(variable: bytes) -> bool:
    is_slurms = variable.startswith((b"SLURM_", b"SLURMD_", b"SRUN_"))
    return is_slurms and not variable.startswith(_SETTINGS)


def hosts() -> dict[str, int]:
    """With the CPUs on each, or 0 where that is not known."""
    listed = os.environ.get("SLURM_JOB_NODELIST")
    listed = listed or ask("squeue", "-h", "-j", job_id() or "", "-o", "%N").strip()
    names = ask("scontrol", "show", "hostnames", listed).split() if listed else []
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cpus = [int(count) for count, times in runs for _ in range(int(times or 1))]
    return dict(zip(names, cpus if len(cpus) == len(names) else [0] * len(names), strict=True))


def _memory(cpus: int) -> int:
    """0 for all that the node has."""
    per_cpu = (number("SLURM_MEM_PER_CPU") or 0) * cpus
    per_gpu = (number("SLURM_MEM_PER_GPU") or 0) * (number("SLURM_GPUS_ON_NODE") or 0)
    if megabytes := number("SLURM_MEM_PER_NODE") or per_cpu or per_gpu:
        return megabytes << 20
    # salloc and srun set none of these when the cluster's default applies.
    shown = ask("scontrol", "show", "job", job) if (job := job_id()) else ""
    if not (found := re.search(r"\bMinMemory(CPU|Node)=(\d+(?:\.\d+)?)([KMGT])", shown)):
        return 0
    size = float(found[2]) * (1 << 10 * (1 + "KMGT".index(found[3])))
    return int(size) * (cpus if found[1] == "CPU" else 1)


def complete(setup: NodeSetup) -> None:
    if cpus := number("SLURM_CPUS_ON_NODE"):
        setup.cpus = setup.cpus or cpus * UNIT
        setup.memory = setup.memory or _memory(cpus) or None
        is_listed = os.environ.keys() & {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}
        if setup.gpus is None and not is_listed:
            setup.gpus = 0  # the node's devices belong to other jobs


def left_s() -> float | None:
    if not (job := job_id()):
        return None
    end = os.environ.get("SLURM_JOB_END_TIME")
    end = end or ask("squeue", "-h", "-j", job, "-o", "%e", SLURM_TIME_FORMAT="%s")
    return int(end) - time.time() if re.fullmatch(r"[0-9]+\s*", end) else None


def kill_wait_s() -> float | None:
    if not job_id():
        return None
    if (known := number("SEXTON_KILL_WAIT")) is not None:
        return known
    found = re.search(r"^KillWait\s*=\s*(\d+)", ask("scontrol", "show", "config"), re.MULTILINE)
    return int(found[1]) if found else _DEFAULT_KILL_WAIT_S
