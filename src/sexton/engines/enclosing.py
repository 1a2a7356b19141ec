"""What a process learns from the batch allocation that it runs in, whichever scheduler's it is."""

import os
import signal
from contextlib import suppress
from functools import cache
from typing import Protocol

from sexton.engines import gridengine_node, slurm_node
from sexton.model.nodes import NodeSetup

# Our scripts set these for the agents of one allocation.
OUR_VARIABLES = (b"SEXTON_KILL_WAIT", b"SEXTON_WARNING_SIGNAL", b"SEXTON_PILOT_CPUS")


class Scheduler(Protocol):
    """A module that knows one scheduler from the inside of its jobs."""

    ENGINE: str
    STARTERS: tuple[str, ...]  # the programs from which a job's processes descend

    def job_id(self) -> str | None: ...
    def describes_job(self, variable: bytes) -> bool: ...
    def hosts(self) -> dict[str, int]: ...
    def complete(self, setup: NodeSetup) -> None: ...
    def left_s(self) -> float | None: ...
    def kill_wait_s(self) -> float | None: ...


SCHEDULERS: tuple[Scheduler, ...] = (slurm_node, gridengine_node)


@cache
def _ancestors() -> list[str]:
    """Their programs' names, the nearest first."""
    names, pid = [], os.getppid()
    with suppress(OSError):
        while pid:
            with open(f"/proc/{pid}/stat", errors="replace") as file:
                name, _, rest = file.read().partition("(")[2].rpartition(")")
            names.append(name)
            pid = int(rest.split()[1])
    return names


def scheduler() -> Scheduler | None:
    """A job that was submitted from another scheduler's job has the variables of both."""
    found = [each for each in SCHEDULERS if each.job_id()]
    if len(found) > 1:
        found[:0] = [each for name in _ancestors() for each in found if name in each.STARTERS]
    return found[0] if found else None


def describes_job(variable: bytes) -> bool:
    """Whether it would mislead an allocation that is submitted from this one."""
    ours = variable in (*OUR_VARIABLES, b"CUDA_VISIBLE_DEVICES")
    return ours or any(each.describes_job(variable) for each in SCHEDULERS)


def complete(setup: NodeSetup) -> None:
    """Fills in what was not given. GPUs are found through CUDA_VISIBLE_DEVICES."""
    if found := scheduler():
        found.complete(setup)


def left_s() -> float | None:
    found = scheduler()
    return found.left_s() if found else None


def kill_wait_s() -> float | None:
    """From the scheduler's SIGTERM to its SIGKILL."""
    if (known := os.environ.get("SEXTON_KILL_WAIT", "")).isdecimal():
        return int(known)
    found = scheduler()
    return found.kill_wait_s() if found else None


def warns_with(signum: signal.Signals) -> bool:
    """Whether the scheduler was asked to send this signal to all as the time limit nears."""
    name = os.environ.get("SEXTON_WARNING_SIGNAL", "").upper().removeprefix("SIG")
    return name in (signum.name.removeprefix("SIG"), str(signum.value))
