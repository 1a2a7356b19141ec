"""Pilots inside the allocation that the client runs in, which stays the user's.

The client reads the allocation (`take_allocation`), as only it is sure to be inside. The agents are
steps of the Slurm job, or tasks of the Grid Engine job, and end as those of `ssh` do, by a word on
their stdin. Nothing here cancels or signals the job itself.
"""

import os
import signal
import socket
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from sexton.engines import enclosing, gridengine_scripts, slurm
from sexton.engines.errors import EngineError
from sexton.engines.gridengine import Gridengine
from sexton.engines.gridengine_request import ParallelEnvironment
from sexton.engines.slurm_steps import SlurmSteps
from sexton.engines.tended import ProcessEngine
from sexton.model.jobs import UNIT
from sexton.model.pilots import Allocation, AllocationStatus, HeldJob, PilotSpec

_NEXT_STEP = "run it inside sbatch, salloc or qsub, or ask for one with slurm or gridengine"
# A step that has lost its srun has this long to sweep.
_KILL_TIMEOUT_S = 6.0


def take_allocation(request: PilotSpec, nodes: int | None) -> None:
    """Fills in the request from this process's allocation. Raises ValueError."""
    if request.auto:
        raise ValueError("a pilot here cannot be automatic, as there is only this one allocation")
    if not (scheduler := enclosing.scheduler()):
        raise ValueError(f"the engine here needs an allocation, but this is in none; {_NEXT_STEP}")
    job = scheduler.job_id() or ""
    if not (granted := scheduler.hosts()):
        raise ValueError(f"cannot find the nodes of job {job}, which may have ended; {_NEXT_STEP}")
    for host in request.hosts:
        if host not in granted:
            raise ValueError(f"job {job} has no node {host}; it has {', '.join(granted)}")
    hosts = [host for host in granted if host in (request.hosts or granted)]
    if nodes and nodes > len(hosts):
        raise ValueError(f"nodes is {nodes}, but job {job} has {len(hosts)}; leave it out for all")
    request.hosts = hosts[:nodes]
    request.nodes = len(request.hosts)
    for host in request.hosts:
        if 0 < granted[host] * UNIT < (request.agent.cpus or 0):
            raise ValueError(
                f"cpus is {(request.agent.cpus or 0) // UNIT}, but job {job} has {granted[host]} "
                f"on {host}; leave it out, and each node offers what it has"
            )
    request.held = HeldJob(scheduler.ENGINE, job, [granted[host] for host in request.hosts])
    others = [each for each in enclosing.SCHEDULERS if each is not scheduler]
    for name in list(request.env):
        if name in enclosing.OUR_VARIABLES or any(each.describes_job(name) for each in others):
            del request.env[name]


def _held(allocation: Allocation) -> HeldJob:
    assert allocation.request.held
    return allocation.request.held


def _steps(allocation: Allocation) -> SlurmSteps:
    return SlurmSteps(allocation, _held(allocation).id)


def _is_this_host(host: str) -> bool:
    return host.partition(".")[0].lower() == socket.gethostname().partition(".")[0].lower()


class Here(ProcessEngine):
    slowest_s = 10.0

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._abandoned_at: dict[str, float] = {}

    def submit(self, allocation: Allocation) -> str:
        held = _held(allocation)
        if held.engine == "gridengine":
            self._check_reach(allocation)
        elif (state := _steps(allocation).job_state()) in slurm.SUSPENDED | {"CONFIGURING"}:
            raise EngineError(f"job {held.id} is {state}", temporary=True)
        elif state != "RUNNING":
            raise EngineError(f"job {held.id} has ended; {_NEXT_STEP}")
        with self._lock:
            self._claim(allocation)
        # Slurm may send its SIGTERM to the launcher too, whose end would cut the jobs' grace short.
        blocked = [signal.SIGTERM] * (held.engine == "slurm")
        before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        try:
            super().submit(allocation)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return held.id

    def _claim(self, allocation: Allocation) -> None:
        """Two agents on a node would each hand out all of its CPUs."""
        held, own = _held(allocation), Path(allocation.directory)
        wanted = [f"{held.engine} {held.id} {host}" for host in allocation.request.hosts]
        for other in own.parent.glob("*/hosts"):
            with suppress(OSError):
                is_live = other.parent != own and (other.parent / "ticket").exists()
                if is_live and set(wanted) & set(other.read_text().splitlines()):
                    raise EngineError(
                        f"pilot {other.parent.name} already has agents in job {held.id}; "
                        "use it, or cancel it first"
                    )
        (own / "hosts").write_text("\n".join(wanted))

    def _check_reach(self, allocation: Allocation) -> None:
        request, job = allocation.request, _held(allocation).id
        if not (others := [host for host in request.hosts if not _is_this_host(host)]):
            return
        if name := os.fsdecode(request.env.get(b"PE", b"")):
            try:
                if ParallelEnvironment.read(partial(Gridengine().run, request), name).reaches_hosts:
                    return
            except EngineError:  # not every host may call qconf, and qrsh will tell
                return
        raise EngineError(
            f"job {job} has no parallel environment with control_slaves, so nothing can be started "
            f"on {others[0]} from {socket.gethostname()}; submit it with one that has"
        )

    def commands(self, allocation: Allocation) -> list[list[str]]:
        request, held = allocation.request, _held(allocation)
        if held.engine == "slurm":
            return _steps(allocation).commands()
        cpus, extra = (request.agent.cpus or 0) // UNIT, list(map(os.fsdecode, request.arguments))
        script = partial(gridengine_scripts.for_host, allocation)
        return [
            ["/bin/bash", "-c", script(host, cpus or slots, extra, is_local=_is_this_host(host))]
            for host, slots in zip(request.hosts, held.cpus, strict=True)
        ]

    def poll(self, prefix: str, allocations: list[Allocation]) -> dict[str, AllocationStatus]:
        found = super().poll(prefix, allocations)
        for each in allocations:
            if status := found.get(each.name):
                status.engine_id = _held(each).id
                try:
                    if _held(each).engine == "slurm" and each.is_live:
                        self._ask_slurm(each, status)
                except EngineError as error:
                    status.state, status.words = "unknown", str(error)
        return found

    def _ask_slurm(self, allocation: Allocation, status: AllocationStatus) -> None:
        """Only when the launcher's word is not enough, as Slurm's controller serves everybody."""
        if status.state == "running":
            if allocation.request.nodes > 1:
                status.ended = max(status.ended, slurm.count_ends(f"{allocation.directory}/log"))
            if (
                allocation.is_silent
                and (state := _steps(allocation).job_state()) in slurm.SUSPENDED
            ):
                status.state, status.words = "suspended", f"Slurm says {state}"
        elif not status.certain:
            since = self._abandoned_at.setdefault(allocation.name, time.monotonic())
            is_late = time.monotonic() > since + _KILL_TIMEOUT_S
            if _steps(allocation).signal("KILL" if is_late else "USR2"):
                status.state = "running"
            else:
                status.certain = True
                del self._abandoned_at[allocation.name]
