"""Agents as steps of a Slurm job that the user holds, for the engine `here`."""

import os
import re
import shlex
from contextlib import suppress

from sexton.engines import slurm
from sexton.engines.errors import EngineError
from sexton.engines.scripts import with_ticket_on_stdin
from sexton.model.pilots import Allocation

# As in gpu:2 and gpu:a100:2(IDX:0-1).
_GPU_COUNT = re.compile(r"\bgpu\b[^,\s(]*?:(\d+)(?=[,\s(]|$)")


class SlurmSteps:
    def __init__(self, allocation: Allocation, job: str) -> None:
        self._allocation, self._request = allocation, allocation.request
        self._job = job

    def _run(self, program: str, *arguments: str) -> str:
        """Prints nothing if Slurm has forgotten the job."""
        engine = slurm.Slurm()
        try:
            return engine.run(self._request, program, *arguments)
        except EngineError as error:
            if "Invalid job id" not in str(error):
                raise
        # After `salloc --clusters`, the job is not on the cluster that we are on.
        if cluster := os.fsdecode(self._request.env.get(b"SLURM_CLUSTER_NAME", b"")):
            with suppress(EngineError):
                return engine.run(self._request, program, f"--clusters={cluster}", *arguments)
        return ""

    def _query(self, *flags: str) -> list[tuple[str, str]]:
        printed = self._run("squeue", "--noheader", f"--jobs={self._job}", *flags)
        return [line.strip().partition(" ")[::2] for line in printed.splitlines()]

    def job_state(self) -> str:
        """The id of an array's last task is also that of the whole array."""
        return dict(self._query("--states=all", "-o", "%A %T")).get(self._job, "")

    def signal(self, name: str) -> bool:
        """Whether there was a step to signal. One goes on if its srun is killed."""
        listed = self._query("--steps", "-o", "%i %j")
        if steps := [step for step, label in listed if label == self._allocation.name]:
            with suppress(EngineError):  # it may just have ended
                self._run("scancel", "--quiet", f"--signal={name}", *steps)
        return bool(steps)

    def commands(self) -> list[list[str]]:
        if gpus := self._gpus_to_ask_for():
            hosts = self._request.hosts
            return [self._command([host], gpus.get(host, 0)) for host in hosts]
        return [self._command(self._request.hosts, 0)]

    def _gpus_to_ask_for(self) -> dict[str, int]:
        """A step has all of a node's GPUs unasked only if the job asked for them by the node."""
        shown = self._run("scontrol", "--details", "show", "job", self._job)
        records = (each for each in shown.split("\n\n") if each.startswith(f"JobId={self._job} "))
        record = next(records, "")
        if re.search(r"\bTresPerNode=\S*gpu", record):
            return {}
        return {
            host: count
            for nodes, gres in re.findall(r"^ +Nodes=(\S+) .*\bGRES=(\S*)", record, re.MULTILINE)
            if (count := sum(map(int, _GPU_COUNT.findall(gres))))
            for host in self._run("scontrol", "show", "hostnames", nodes).split()
        }

    def _command(self, hosts: list[str], gpus: int) -> list[str]:
        step = [f"--jobid={self._job}", f"--job-name={self._allocation.name}", "--input=all"]
        step += [f"--nodelist={','.join(hosts)}", f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}"]
        step += [*slurm.STEP_FLAGS.split(), *[f"--gpus={gpus}"] * bool(gpus)]
        step += map(os.fsdecode, self._request.arguments)
        step += ["/bin/bash", "-c", with_ticket_on_stdin(self._request, 0)]
        # The job's whole count of GPUs would be too many for a part of its nodes.
        before = f"{slurm.BEFORE_STEP}unset SLURM_GPUS\n"
        return ["/bin/bash", "-c", f"{before}exec srun {shlex.join(step)}"]
