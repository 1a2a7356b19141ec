"""Pilots as Slurm batch jobs, found by their names. Nodes read the ticket from its file."""

import math
import os
import re
import shlex
import subprocess
from contextlib import suppress

from sexton.engines import Allocation, AllocationStatus, EngineError
from sexton.engines.scripts import set_up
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
_TIMEOUT_S = 120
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


def _run(allocation: Allocation, *argv: str, stdin: str = "", timeout_s: int = _TIMEOUT_S) -> str:
    request = allocation.request
    env = {
        name: value
        for name, value in request.env.items()
        if name.startswith(_KEPT) or not name.startswith(_MISLEADING)
    }
    try:
        done = subprocess.run(
            argv,
            input=os.fsencode(stdin),
            capture_output=True,
            env=env,
            cwd=request.cwd if os.path.isdir(request.cwd) else "/",
            timeout=timeout_s,
        )
    except FileNotFoundError:
        raise EngineError(f"{argv[0]} is not on PATH; is this a Slurm login node?") from None
    except subprocess.TimeoutExpired:
        raise EngineError(f"{argv[0]} did not answer in {timeout_s} s") from None
    if done.returncode:
        raise EngineError(" ".join(os.fsdecode(done.stderr).split()) or f"{argv[0]} failed")
    return os.fsdecode(done.stdout)


def _warning_signal(request: PilotSpec) -> str:
    """Of `--signal=[R:]SIGNAL[@TIME]`. With `B:`, only the batch script gets it."""
    given = [b"--signal", request.env.get(b"SBATCH_SIGNAL", b""), *request.arguments]
    specs = re.findall(r"(?:^|\0)--signal[=\0]([^\0]*)", os.fsdecode(b"\0".join(given)))
    found = re.fullmatch(r"(?:R:)?(\w+)(?:@\d+)?", specs[-1], re.ASCII)
    return found[1] if found else ""


def _count_ends(log: str | None) -> int:
    """Only srun knows of a task that failed while the others run on."""
    if log:
        with suppress(OSError), open(log, "rb") as file:
            return len(_TASK_FAILED.findall(file.read(1 << 16)))
    return 0


class Slurm:
    fastest_s = 0.5
    slowest_s = 30.0

    def submit(self, allocation: Allocation) -> str:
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
        command = [*map(os.fsdecode, request.command), "0", f"{allocation.directory}/ticket"]
        script = _SCRIPT.format(
            setup=set_up(request), warning=_warning_signal(request), command=shlex.join(command)
        )
        printed = _run(allocation, "sbatch", *flags, *extra, *ours, stdin=script)
        if not (ids := re.findall(r"^(\d+)(?:;.*)?$", printed, re.MULTILINE)):
            raise EngineError(f"sbatch printed no job id: {printed.strip()}")
        return str(ids[-1])

    def poll(self, prefix: str, allocations: list[Allocation]) -> dict[str, AllocationStatus]:
        query = [
            "--noheader",
            "--all",
            "--states=all",
            f"--user={os.getuid()}",
            "-o",
            "%A|%T|%j|%r",
        ]
        names = {each.engine_id: each.name for each in allocations}
        logs = {
            each.name: f"{each.directory}/log" for each in allocations if each.request.nodes > 1
        }
        found = {}
        for line in _run(allocations[0], "squeue", *query).splitlines():
            job, state, name, reason = [*line.strip().split("|", 3), "", "", ""][:4]
            name = names.get(job, name)  # a user may have renamed it
            if not name.startswith(prefix):
                continue
            words = f"Slurm says {state}" + ("" if reason in ("", "None") else f" ({reason})")
            if state in _GONE:
                found[name] = AllocationStatus(job, "gone", words, certain=state != "NODE_FAIL")
            elif state == "PENDING":
                kind = "hopeless" if _HOPELESS.search(reason) else "pending"
                found[name] = AllocationStatus(job, kind, words)  # type: ignore[arg-type]
            else:
                found[name] = AllocationStatus(
                    job, "running", words, ended=_count_ends(logs.get(name))
                )
        return found

    def cancel(self, allocations: list[Allocation]) -> None:
        _run(allocations[0], "scancel", "--quiet", *(each.engine_id or "" for each in allocations))

    def kill(self, allocations: list[Allocation]) -> None:
        """Even `scancel --signal=KILL` waits out KillWait, and a pending job blocks any signal."""
        if running := [each.engine_id or "" for each in allocations if each.running]:
            with suppress(EngineError):
                argv = ["scancel", "--quiet", "--signal=USR2", *running]
                _run(allocations[0], *argv, timeout_s=_SIGNAL_TIMEOUT_S)
        self.cancel(allocations)
