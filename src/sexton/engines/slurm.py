"""Pilots as Slurm batch jobs. `slurm_node.py` has what their agents learn on the nodes.

A job that sbatch sent to another cluster has the id that sbatch prints for it: `ID;CLUSTER`.
"""

import math
import os
import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from functools import cache, partial

from sexton.engines.batch import BatchEngine
from sexton.engines.errors import EngineError
from sexton.model import units
from sexton.model.jobs import UNIT
from sexton.model.pilots import Allocation, AllocationStatus, PilotSpec

_GONE = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "REVOKED", "TIMEOUT",
}  # fmt: skip
_NO_FAULT_OF_ITS_OWN = {"BOOT_FAIL", "NODE_FAIL", "PREEMPTED"}
SUSPENDED = {"SUSPENDED", "STOPPED"}
# Slurm takes such a job, and lets it pend for ever.
_HOPELESS = re.compile(r"InvalidAccount|DependencyNeverSatisfied")
# These may be true of only one of the job's partitions.
_HOPELESS_IN_PARTITION = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|InvalidQOS|AccountNotAllowed"
    r"|QOSNotAllowed|Max\w+PerJob|Max\w+PerNode|MaxMemPerLimit"
)
# With these, a job is not what one call of squeue finds under its name.
_UNSUPPORTED = re.compile(r"-a.*|--(array|wrap|wait|test-only)(=.*)?|-W", re.DOTALL)
# The user's defaults for what these commands select and print. Clusters are named by a flag.
_MISLEADING = (b"SQUEUE_", b"SCANCEL_", b"SBATCH_ARRAY_INX", b"SBATCH_CLUSTERS", b"SBATCH_WAIT")
_TASK_FAILED = re.compile(rb"^srun: error: .*: tasks? [-,0-9]+: Exited", re.MULTILINE)
_SIGNAL_TIMEOUT_S = 10

# srun reads the variables that are unset here as options. They describe the user's tasks, and would
# give an agent the share of one, or pass its step's shape on to the steps that jobs start.
BEFORE_STEP = """
export SLURM_JOB_END_TIME=$(unset "${!SQUEUE_@}"
    SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)
export SEXTON_KILL_WAIT=$(scontrol show config | sed -n 's/^KillWait *= *\\([0-9]*\\).*/\\1/p')
unset "${!SRUN_@}" "${!SLURM_CPUS_PER_@}" "${!SLURM_NTASKS@}" "${!SLURM_CPU_BIND@}" \\
    "${!SLURM_MEM_BIND@}" "${!SLURM_STEP@}" "${!SLURM_PTY_@}" "${!SLURM_DIST@}" \\
    SLURM_{NPROCS,GPUS_PER_TASK,TRES_PER_TASK,GPU_BIND,TRES_BIND,HINT,EXACT,EXCLUSIVE} \\
    SLURM_{HOSTFILE,LABELIO,STDINMODE,STDOUTMODE,STDERRMODE,TIMELIMIT,IMMEDIATE}
"""
# One task on each node has all that the job has there, and keeps none of it from other steps.
# With no binding of its own, it is bound to all of the job's CPUs.
STEP_FLAGS = (
    "--ntasks-per-node=1 --whole --overlap --cpu-bind=none --mpi=none --export=ALL "
    "--kill-on-bad-exit=0 --wait=0"
)
_SCRIPT = """#!/bin/bash
# Without cgroups, Slurm loses track of what the set-up started once this script is dead.
trap '[ "${{sexton_is_set_up-}}" ] || kill -KILL -$$' EXIT
{setup}
sexton_is_set_up=1
export SEXTON_WARNING_SIGNAL={warning}{before}
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" {flags} {command} &
# srun answers SIGTERM by killing its step, so it must not be this script's last command.
trap : TERM
until wait $!; do status=$?; kill -0 $! 2>/dev/null || exit $status; done
"""


def _warning_signal(request: PilotSpec) -> str:
    """Of `--signal=[R:]SIGNAL[@TIME]`. With `B:`, only the batch script gets it."""
    given = [b"--signal", request.env.get(b"SBATCH_SIGNAL", b""), *request.arguments]
    specs = re.findall(r"(?:^|\0)--signal[=\0]([^\0]*)", os.fsdecode(b"\0".join(given)))
    found = re.fullmatch(r"(?:R:)?(\w+)(?:@\d+)?", specs[-1], re.ASCII)
    return found[1] if found else ""


def _clusters_named(request: PilotSpec) -> str:
    """As sbatch would take them from its arguments or the environment."""
    given = re.findall(
        r"(?:^|\0)(?:--clusters?[=\0]|-M\0?)([^\0]*)", os.fsdecode(b"\0".join(request.arguments))
    )
    default = request.env.get(b"SLURM_CLUSTERS") or request.env.get(b"SBATCH_CLUSTERS", b"")
    return str(given[-1]) if given else os.fsdecode(default)


def _clusters_of(allocation: Allocation) -> tuple[str, ...]:
    """Where it is, or may be if that is not yet known. "" is the cluster that we are on."""
    if allocation.engine_id:
        return (allocation.engine_id.partition(";")[2],)
    return tuple(_clusters_named(allocation.request).split(","))


def _on(cluster: str) -> list[str]:
    return [f"--clusters={cluster}"] if cluster else []


def count_ends(log: str) -> int:
    """Only srun knows of a task that failed while the others run on."""
    with suppress(OSError), open(log, "rb") as file:
        return len(_TASK_FAILED.findall(file.read(1 << 16)))
    return 0


def _is_within(partition: dict[str, str], nodes: str, cpus: str, time: str) -> bool:
    """What is unlimited, or cannot be read, counts as enough."""
    for asked, limit in [(nodes, "MaxNodes"), (nodes, "TotalNodes"), (cpus, "TotalCPUs")]:
        with suppress(KeyError, ValueError):
            if int(asked) > int(partition[limit]):
                return False
    with suppress(KeyError, ValueError):
        return units.seconds("time", time) <= units.seconds("time", partition["MaxTime"])
    return True


class Slurm(BatchEngine):
    scheduler = "Slurm"
    temporary_errors = (
        r"Unable to contact slurm controller|temporarily un|try again|standby mode"
        r"|Connection refused|connection failure|SubmitJob|partition not available"
    )
    doubtful_errors = (
        r"timed out|Zero Bytes|(send|receive) failure|Connection reset|Broken pipe"
        r"|Transport endpoint|Unexpected message"
    )
    cluster_variables = (b"SLURM_CONF", b"SLURM_CONF_SERVER", b"SLURM_JWT")

    def passes_on(self, variable: bytes) -> bool:
        return super().passes_on(variable) and not variable.startswith(_MISLEADING)

    def cluster(self, allocation: Allocation) -> Hashable:
        return super().cluster(allocation), _clusters_of(allocation)

    def script(self, allocation: Allocation, set_up_lines: str, command: str) -> str:
        warning = _warning_signal(allocation.request)
        parts = {"before": BEFORE_STEP, "flags": STEP_FLAGS}
        return _SCRIPT.format(setup=set_up_lines, warning=warning, command=command, **parts)

    def submit_script(self, allocation: Allocation, script: str) -> str:
        request, agent = allocation.request, allocation.request.agent
        extra = list(map(os.fsdecode, request.arguments))
        for argument in filter(_UNSUPPORTED.fullmatch, extra):
            raise EngineError(f"a pilot cannot be submitted with {argument}")
        if "all" in _clusters_of(allocation):
            raise EngineError("a pilot cannot be submitted to all clusters; list them by name")
        flags = [*_on(_clusters_named(request)), f"--nodes={request.nodes}", "--ntasks-per-node=1"]
        flags += [f"--cpus-per-task={agent.cpus // UNIT}"] if agent.cpus else []
        flags += [f"--time={math.ceil(request.time_s / 60)}"] if request.time_s else []
        flags += [f"--mem={math.ceil(agent.memory / 2**20)}M"] if agent.memory else []
        flags += [f"--gres=gpu:{agent.gpus}"] if agent.gpus else []
        flags += [f"--nodelist={','.join(request.hosts)}"] if request.hosts else []
        log = f"{allocation.directory}/log"
        # Slurm expands % in a file's name, unless the name has a backslash.
        log = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
        ours = [f"--job-name={allocation.name}", f"--output={log}", f"--error={log}"]
        ours += ["--open-mode=append", "--no-requeue", "--parsable"]
        printed = self.run(request, "sbatch", *flags, *extra, *ours, stdin=script)
        if not (ids := re.findall(r"^\d+(?:;\S+)?$", printed, re.MULTILINE)):
            raise EngineError(f"sbatch printed no job id: {printed.strip()}")
        return str(ids[-1])

    def jobs(self, allocations: list[Allocation]) -> Iterator[tuple[str, AllocationStatus]]:
        for cluster in _clusters_of(allocations[0]):
            yield from self._jobs_on(cluster, allocations)

    def _jobs_on(
        self, cluster: str, allocations: list[Allocation]
    ) -> Iterator[tuple[str, AllocationStatus]]:
        request = allocations[0].request
        query = [*_on(cluster), "--noheader", "--all", "--states=all", f"--user={os.getuid()}"]
        printed = self.run(request, "squeue", *query, "-o", "%A|%T|%P|%D|%C|%l|%j|%r")
        names = {each.engine_id: each.name for each in allocations}
        logs = {each.name: each.directory for each in allocations if each.request.nodes > 1}
        partitions = cache(partial(self._partitions, request, cluster))
        for row in (line.strip().split("|", 7) for line in printed.splitlines()):
            if len(row) < 8:  # such as the line that names a cluster
                continue
            job, state, queues, nodes, cpus, time, name, reason = row
            job += f";{cluster}" if cluster else ""
            name = names.get(job, name)  # a user may have renamed it
            text = f"Slurm says {state}" + ("" if reason in ("", "None") else f" ({reason})")
            status = AllocationStatus(job, "running", text)
            if state in _GONE:
                status.state, status.certain = "gone", state != "NODE_FAIL"
                status.temporary = state in _NO_FAULT_OF_ITS_OWN
            elif state == "PENDING":
                is_hopeless = bool(_HOPELESS.search(reason))
                if job in names and _HOPELESS_IN_PARTITION.search(reason):
                    # squeue gives the reason of only one. Too few nodes may be up only for now.
                    is_hopeless = ("," not in queues and reason != "PartitionNodeLimit") or not any(
                        _is_within(partitions().get(each, {}), nodes, cpus, time)
                        for each in queues.split(",")
                    )
                status.state = "hopeless" if is_hopeless else "pending"
            elif state in SUSPENDED:
                status.state = "suspended"
            elif name in logs:
                status.ended = count_ends(f"{logs[name]}/log")
            yield name, status

    def _partitions(self, request: PilotSpec, cluster: str) -> dict[str, dict[str, str]]:
        with suppress(EngineError):
            argv = ["scontrol", *_on(cluster), "--all", "--oneliner", "show", "partition"]
            lines = self.run(request, *argv).splitlines()
            shown = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
            return {each.get("PartitionName", ""): each for each in shown}
        return {}

    def _scancel(self, allocations: list[Allocation], *flags: str, timeout_s: int = 120) -> None:
        ids = [(each.engine_id or "").partition(";")[0] for each in allocations]
        argv = ["scancel", *_on(_clusters_of(allocations[0])[0]), "--quiet", *flags, *ids]
        self.run(allocations[0].request, *argv, timeout_s=timeout_s)

    def cancel_jobs(self, allocations: list[Allocation]) -> None:
        self._scancel(allocations)

    def kill_jobs(self, allocations: list[Allocation]) -> None:
        """Even `scancel --signal=KILL` waits out KillWait, and a pending job blocks any signal."""
        if running := [each for each in allocations if each.running]:
            with suppress(EngineError):
                self._scancel(running, "--signal=USR2", timeout_s=_SIGNAL_TIMEOUT_S)
        self._scancel(allocations)
