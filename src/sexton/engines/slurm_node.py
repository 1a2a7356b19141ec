"""What an agent learns from the Slurm allocation that it runs in, if any."""

import os
import re
import signal
import subprocess
import time
from functools import partial

from sexton.contain import shortage
from sexton.model.jobs import UNIT
from sexton.model.nodes import NodeSetup

_DEFAULT_KILL_WAIT_S = 30.0


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if re.fullmatch("[0-9]+", text) else None


def _run(*argv: str) -> str:
    env = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        run = partial(subprocess.run, argv, capture_output=True, text=True, env=env, timeout=20)
        return shortage.retry(run).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return ""


def _memory(cpus: int) -> int:
    """0 for all that the node has."""
    if megabytes := _number("SLURM_MEM_PER_NODE") or (_number("SLURM_MEM_PER_CPU") or 0) * cpus:
        return megabytes << 20
    # salloc sets neither variable when the cluster's default applies.
    job = os.environ.get("SLURM_JOB_ID")
    shown = _run("scontrol", "show", "job", job) if job else ""
    if not (found := re.search(r"\bMinMemory(CPU|Node)=(\d+(?:\.\d+)?)([KMGT])", shown)):
        return 0
    size = float(found[2]) * (1 << 10 * (1 + "KMGT".index(found[3])))
    return int(size) * (cpus if found[1] == "CPU" else 1)


def complete(setup: NodeSetup) -> None:
    """Fills in what was not given. GPUs are found through CUDA_VISIBLE_DEVICES."""
    if cpus := _number("SLURM_CPUS_ON_NODE"):
        setup.cpus = setup.cpus or cpus * UNIT
        setup.memory = setup.memory or _memory(cpus) or None
        if setup.gpus is None and "CUDA_VISIBLE_DEVICES" not in os.environ:
            setup.gpus = 0  # the node's devices belong to other jobs


def left_s() -> float | None:
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    end = os.environ.get("SLURM_JOB_END_TIME") or _run("squeue", "-h", "-j", job, "-o", "%e")
    return int(end) - time.time() if re.fullmatch(r"[0-9]+\s*", end) else None


def warns_with(signum: signal.Signals) -> bool:
    """Whether `sbatch --signal` has Slurm send this signal as the time limit nears."""
    name = os.environ.get("SEXTON_WARNING_SIGNAL", "").upper().removeprefix("SIG")
    return name in (signum.name.removeprefix("SIG"), str(signum.value))


def kill_wait_s() -> float | None:
    """From Slurm's SIGTERM to its SIGKILL."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    if (known := _number("SEXTON_KILL_WAIT")) is not None:
        return known
    found = re.search(r"^KillWait\s*=\s*(\d+)", _run("scontrol", "show", "config"), re.MULTILINE)
    return int(found[1]) if found else _DEFAULT_KILL_WAIT_S
