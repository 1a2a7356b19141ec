"""Pilots as Slurm batch jobs. `slurm_node.py` has what their agents learn on the nodes."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from sexton.engines import Allocation, AllocationStatus, EngineError
from sexton.engines.batch import BatchEngine
from sexton.model.jobs import UNIT
from sexton.model.pilots import PilotSpec

_GONE = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "REVOKED", "TIMEOUT",
}  # fmt: skip
# Slurm takes such a job, and lets it pend for ever.
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|BadConstraints|Invalid(Account|QOS)|AccountNotAllowed"
    r"|QOSNotAllowed|DependencyNeverSatisfied|Max\w+PerJob|Max\w+PerNode|MaxMemPerLimit"
)
# With these, a job is not what one call of squeue finds under its name.
_UNSUPPORTED = re.compile(r"-[Ma].*|--(clusters?|array|wrap|wait|test-only)(=.*)?|-W", re.DOTALL)
# Of an enclosing job, or the user's defaults for what these commands select and print.
_MISLEADING = (
    b"SLURM_", b"SLURMD_", b"SRUN_", b"CUDA_VISIBLE_DEVICES", b"SQUEUE_", b"SCANCEL_",
    b"SBATCH_ARRAY_INX", b"SBATCH_CLUSTERS", b"SBATCH_WAIT",
)  # fmt: skip
_KEPT = (b"SLURM_CONF", b"SLURM_JWT")
_TASK_FAILED = re.compile(rb"^srun: error: .*: tasks? [-,0-9]+: Exited", re.MULTILINE)
_SIGNAL_TIMEOUT_S = 10

_SCRIPT = """#!/bin/bash
# Without cgroups, Slurm loses track of what the set-up started once this script is dead.
trap '[ "${{sexton_is_set_up-}}" ] || kill -KILL -$$' EXIT
{setup}
sexton_is_set_up=1
export SEXTON_WARNING_SIGNAL={warning}
export SLURM_JOB_END_TIME=$(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o %e)
export SEXTON_KILL_WAIT=$(scontrol show config | sed -n 's/^KillWait *= *\\([0-9]*\\).*/\\1/p')
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \\
    --whole --mpi=none --export=ALL --kill-on-bad-exit=0 --wait=0 {command} &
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


def _count_ends(log: str) -> int:
    """Only srun knows of a task that failed while the others run on."""
    with suppress(OSError), open(log, "rb") as file:
        return len(_TASK_FAILED.findall(file.read(1 << 16)))
    return 0


class Slurm(BatchEngine):
    scheduler = "Slurm"

    def passes_on(self, variable: bytes) -> bool:
        return variable.startswith(_KEPT) or not variable.startswith(_MISLEADING)

    def script(self, request: PilotSpec, set_up_lines: str, command: str) -> str:
        return _SCRIPT.format(setup=set_up_lines, warning=_warning_signal(request), command=command)

    def submit_script(self, allocation: Allocation, script: str) -> str:
        request, agent = allocation.request, allocation.request.agent
        extra = list(map(os.fsdecode, request.arguments))
        for argument in filter(_UNSUPPORTED.fullmatch, extra):
            raise EngineError(f"a pilot cannot be submitted with {argument}")
        flags = [f"--nodes={request.nodes}", "--ntasks-per-node=1"]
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
        if not (ids := re.findall(r"^(\d+)(?:;.*)?$", printed, re.MULTILINE)):
            raise EngineError(f"sbatch printed no job id: {printed.strip()}")
        return str(ids[-1])

    def jobs(self, allocations: list[Allocation]) -> Iterator[tuple[str, AllocationStatus]]:
        query = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}"]
        printed = self.run(allocations[0].request, "squeue", *query, "-o", "%A|%T|%j|%r")
        names = {each.engine_id: each.name for each in allocations}
        logs = {each.name: each.directory for each in allocations if each.request.nodes > 1}
        for line in printed.splitlines():
            job, state, name, reason = [*line.strip().split("|", 3), "", "", ""][:4]
            name = names.get(job, name)  # a user may have renamed it
            text = f"Slurm says {state}" + ("" if reason in ("", "None") else f" ({reason})")
            if state in _GONE:
                yield name, AllocationStatus(job, "gone", text, certain=state != "NODE_FAIL")
            elif state == "PENDING":
                is_hopeless = _HOPELESS.search(reason)
                yield name, AllocationStatus(job, "hopeless" if is_hopeless else "pending", text)
            else:
                ended = _count_ends(f"{logs[name]}/log") if name in logs else 0
                yield name, AllocationStatus(job, "running", text, ended=ended)

    def cancel(self, allocations: list[Allocation]) -> None:
        ids = [each.engine_id or "" for each in allocations]
        self.run(allocations[0].request, "scancel", "--quiet", *ids)

    def kill(self, allocations: list[Allocation]) -> None:
        """Even `scancel --signal=KILL` waits out KillWait, and a pending job blocks any signal."""
        if running := [each.engine_id or "" for each in allocations if each.running]:
            with suppress(EngineError):
                argv = ["scancel", "--quiet", "--signal=USR2", *running]
                self.run(allocations[0].request, *argv, timeout_s=_SIGNAL_TIMEOUT_S)
        self.cancel(allocations)
