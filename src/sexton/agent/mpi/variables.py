"""The variables that tell Open MPI 4 and 5, MPICH and `srun` what a job has been granted."""

import os
import shlex

from sexton.agent import environment
from sexton.agent.mpi.files import SCRIPTS, LauncherFiles
from sexton.agent.pinning import PINNED
from sexton.agent.server_specs import SCRATCH_VARIABLES
from sexton.contain import spawn
from sexton.model.resources import whole_cpus
from sexton.model.tasks import Command, launcher_in
from sexton.protocol.agent import Assign

SOCKET = "launches"  # in the run directory
_HOSTFILE = b"SEXTON_HOSTFILE"
# Lists what we have set, so that a job's own jobs do not inherit it.
_OURS = b"SEXTON_MPI_VARIABLES"

# Launchers would go by the scheduler's whole allocation, and start daemons through the scheduler.
_NO_SCHEDULER = {
    "OMPI_MCA_ras": "^slurm,gridengine,tm,lsf",
    "OMPI_MCA_plm": "rsh",
    "PRTE_MCA_ras": "^slurm,gridengine,pbs,lsf",
    "PRTE_MCA_plm": "ssh",
    "HYDRA_RMK": "user",
    "HYDRA_LAUNCHER": "ssh",
}
_ON_SEVERAL_NODES = {
    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",  # only the first node may launch
    "OMPI_MCA_plm_rsh_disable_qrsh": "1",
    "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    "PRTE_MCA_plm_ssh_disable_qrsh": "1",
    "HYDRA_ENV": "none",  # or every rank would get the first node's GPUs and directories
}
_LAUNCHERS = ("OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent", "HYDRA_LAUNCHER_EXEC")
# Open MPI's own directory is shared by all its runs, and stays behind when one is killed.
# Each `mpirun` would bind its ranks to the node's first cores.
_UNPINNED = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
}
# A job that has not said that it is for MPI may ask for any number of ranks, as MPICH's always may.
_ANY_NUMBER = {
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}

# Of a launcher that started the submitter or the agent. MPI would take the job for that rank.
_OF_A_RANK = (
    b"PMI_", b"PMIX_", b"OMPI_COMM_WORLD_", b"OMPI_UNIVERSE_SIZE", b"OMPI_MCA_ess",
    b"OMPI_MCA_pmix", b"OMPI_MCA_orte_", b"OMPI_APP_CTX_", b"MPI_LOCAL", b"HYDI_CONTROL_FD",
)  # fmt: skip
_OF_A_SCHEDULERS_LAUNCHER = (b"HYDRA_BOOTSTRAP", b"HYDRA_LAUNCHER_EXTRA_ARGS")
# Of the step in which the agent runs. `srun` would take most of them for options.
_OF_THE_AGENTS_STEP = (
    b"SLURM_STEP", b"SLURM_PROCID", b"SLURM_LOCALID", b"SLURM_NODEID", b"SLURM_GTIDS",
    b"SLURM_TASK", b"SLURM_NTASKS", b"SLURM_NPROCS", b"SLURM_CPU_BIND", b"SLURM_MEM_BIND",
    b"SLURM_DISTRIBUTION", b"SLURM_SRUN_", b"SLURM_LAUNCH_", b"SLURM_EXPORT_ENV", b"SLURM_HINT",
    b"SLURM_TRES_PER_TASK", b"SLURM_MPI_TYPE", b"SLURM_HET_", b"SLURM_KILL_BAD_EXIT", b"SLURM_WAIT",
    b"SLURM_PTY_", b"SLURM_LABELIO", b"SRUN_",
)  # fmt: skip


def is_for_ranks(assign: Assign) -> bool:
    """Whether each of its CPUs is likely to have a process, so that those need no threads."""
    task = assign.task
    return assign.options.starts_once or (type(task) is Command and bool(launcher_in(task.argv)))


def _encoded(variables: dict[str, str]) -> dict[bytes, bytes]:
    return {name.encode(): os.fsencode(value) for name, value in variables.items()}


class MpiVariables:
    def __init__(self, files: LauncherFiles, run_dir: str) -> None:
        self.files = files
        self._host = os.uname().nodename
        self._socket = f"{run_dir}/{SOCKET}"
        # On a node of a Slurm allocation: its name there, and the socket of every node's agent.
        self.slurm: tuple[str, str] | None = None

    def server_argv(self) -> list[bytes]:
        """What a job that starts once runs on its later nodes."""
        return list(map(os.fsencode, spawn.script_argv(spawn.MPI_CLIENT, "serve", self._socket)))

    def add_to(self, env: dict[bytes, bytes], assign: Assign, scratch: str) -> None:
        """Only the job's own `env` option counts for more."""
        options, given = assign.options, dict(assign.options.env)
        is_a_ranks = b"PMI_RANK" in env or b"PMIX_RANK" in env
        stale = _OF_A_SCHEDULERS_LAUNCHER + _OF_A_RANK * is_a_ranks
        stale += _OF_THE_AGENTS_STEP if self.slurm else ()
        inherited = env.get(_OURS, b"").split()
        for name in list(env):
            is_stale = name in inherited or (name.startswith(stale) and b"PMIX_MCA_" not in name)
            if is_stale and name not in given:
                del env[name]

        defaults = {} if options.pin else _UNPINNED | ({} if options.starts_once else _ANY_NUMBER)
        defaults |= dict.fromkeys(SCRATCH_VARIABLES, scratch)
        ours = {name: value for name, value in _encoded(defaults).items() if name not in env}
        ours |= _encoded(self._of_the_grant(assign, b"PE_HOSTFILE" in env))
        if options.pin:
            root = self.files.hwloc_root(given[PINNED])
            ours |= _encoded({"HWLOC_FSROOT": root, "HWLOC_THISSYSTEM": "1"})
        env |= {name: value for name, value in ours.items() if name not in given}
        env[_OURS] = b" ".join([PINNED, *ours])
        if self.slurm:
            env[b"PATH"] = os.fsencode(f"{SCRIPTS}/path:") + env.get(b"PATH", os.defpath.encode())
        if is_for_ranks(assign):
            environment.set_threads(env, 1)

    def _of_the_grant(self, assign: Assign, in_grid_engine: bool) -> dict[str, str]:
        options, cpus = assign.options, whole_cpus(assign.options)
        hosts = assign.hosts or (self._host,)
        reaches_others = options.starts_once and len(hosts) > 1
        reached = hosts if reaches_others else (self._host,)
        directory = self.files.hosts(reached, cpus)
        found = _NO_SCHEDULER | {
            _HOSTFILE.decode(): f"{self.files.hosts(hosts, cpus)}/hosts",
            "OMPI_MCA_orte_default_hostfile": f"{directory}/slots",
            "PRTE_MCA_prte_default_hostfile": f"{directory}/slots",
            "HYDRA_HOST_FILE": f"{directory}/hosts",
        }
        if reaches_others:
            launch = spawn.script_argv(spawn.MPI_CLIENT, "launch", self._socket)
            found |= _ON_SEVERAL_NODES | dict.fromkeys(_LAUNCHERS, self.files.launcher())
            found["SEXTON_MPI_LAUNCH"] = shlex.join(launch)
        if in_grid_engine:
            found |= {"NSLOTS": str(cpus * len(reached)), "NHOSTS": str(len(reached))}
        if self.slurm:
            names = (assign.slurm_names if reaches_others else ()) or (self.slurm[0],)
            found |= self._of_slurm(names, cpus, self.slurm[1], is_for_ranks(assign))
        return found

    def _of_slurm(
        self, names: tuple[str, ...], cpus: int, socket: str, has_ranks: bool
    ) -> dict[str, str]:
        """As if the grant were an allocation of its own."""
        adopt = spawn.script_argv(spawn.MPI_CLIENT, "adopt", socket, os.environ["SLURM_JOB_ID"])
        tasks = cpus if has_ranks else 1
        return {
            "SLURM_SEXTON_NODES": os.environ.get("SLURM_JOB_NODELIST", ""),
            "SLURM_SEXTON_PROLOG": shlex.join(adopt),
            "SLURM_TASK_PROLOG": f"{SCRIPTS}/task-prolog",
            "SLURM_HOSTFILE": f"{self.files.hosts(names, cpus)}/rounds",
            "SLURM_OVERLAP": "1",
            "SLURM_CPUS_ON_NODE": str(cpus),
            "SLURM_CPUS_PER_TASK": str(cpus // tasks),
            "SLURM_NTASKS": str(tasks * len(names)),
            **dict.fromkeys(["SLURM_JOB_NODELIST", "SLURM_NODELIST"], ",".join(names)),
            **dict.fromkeys(["SLURM_JOB_NUM_NODES", "SLURM_NNODES"], str(len(names))),
        }
