"""The engines that the tests run on, and a look at them that shares no code with sexton."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import procs

HAS_SLURM = os.path.exists("/run/cluster/head-slurmctld.pid")
HAS_GRIDENGINE = os.path.exists("/run/netns/node1") and socket.gethostname() == "head"
SLEEP = "sleep 600"
# Leaves a daemon that has escaped from its session and ignores SIGTERM, and waits.
WITH_DAEMON = f"(trap '' TERM; setsid {SLEEP} >/dev/null 2>&1 &); exec {SLEEP}"
STUBBORN = f"trap '' TERM; exec {SLEEP}"
_SQUEUE, _QSTAT = shutil.which("squeue"), shutil.which("qstat")


def require(condition, reason):
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def require_slurm():
    require(HAS_SLURM, "needs the cluster of tests/bin/with-slurm, which needs root")


def require_gridengine():
    require(HAS_GRIDENGINE, "needs the cluster of tests/bin/with-gridengine, which needs root")


def processes(text):
    """Those on the cluster's nodes are not our descendants, but it has process ids of its own."""
    return procs.running(text, 1 if HAS_SLURM or HAS_GRIDENGINE else None)


def sleepers():
    return [pid for pid in processes(SLEEP) if procs.command(pid) == SLEEP]


def await_sleepers(count):
    return procs.until(lambda: len(pids := sleepers()) == count and pids)


def of_pilots():
    """The processes of guards, agents and jobs."""
    found = sleepers() + processes("sexton.mains.pilot") + processes("sexton.mains.agent.pilot")
    return [procs.command(pid)[-80:] for pid in found]


def queue(columns="%A", states="PD,R,CG,CF,S"):
    """The scheduler's live jobs. Of Grid Engine's, only the ids."""
    if HAS_GRIDENGINE:
        listed = subprocess.check_output([_QSTAT], text=True).splitlines()[2:]
        return [line.split()[0] for line in listed]
    argv = [_SQUEUE, "--noheader", f"--states={states}", "-o", columns]
    return subprocess.check_output(argv, text=True).splitlines()


def delete(*jobs):
    subprocess.run(["scancel" if HAS_SLURM else "qdel", *jobs], check=False, capture_output=True)


def submit_script(flags, text):
    """A batch job of the user's own, in this directory. Its output goes to the file `out`."""
    argv = ["sbatch", "--parsable", "-o", "out"]
    if HAS_GRIDENGINE:
        argv = ["qsub", "-terse", "-cwd", "-V", "-j", "y", "-o", "out", "-S", "/bin/bash"]
    script = f"#!/bin/bash\nexport TMPDIR={os.environ['TMPDIR']}\n{text}\n"
    return subprocess.check_output([*argv, *flags.split()], input=script, text=True).strip()


@contextlib.contextmanager
def allocation(monkeypatch):
    """Two nodes of two CPUs, with this process as if inside them. Gives the job's id."""
    flags = "-N2 -n4" if HAS_SLURM else "-pe mpi 4"
    job = submit_script(flags, "env -0 >env.new; mv env.new env; exec sleep 3000")
    try:
        procs.until(Path("env").exists)
        for name, _, value in (each.partition("=") for each in Path("env").read_text().split("\0")):
            if name.startswith(("SLURM", "SGE_", "JOB_", "PE", "NSLOTS")):
                monkeypatch.setenv(name, value)
        yield job
    finally:
        delete(job)
        procs.until(lambda: not queue())


def wrap(directory, monkeypatch, program, text=""):
    """Puts shell text before a program on PATH. Returns a function that gives its calls so far."""
    directory.mkdir(exist_ok=True)
    calls, script = directory / f"{program}.calls", directory / program
    calls.touch()
    script.write_text(
        f'#!/bin/sh\nreal={shutil.which(program)}\necho "$*" >>{calls}\n{text}\nexec $real "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    return lambda: calls.read_text().splitlines()


@contextlib.contextmanager
def closed_port():
    """It is ours, and refuses every connection."""
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


# `offline` keeps Ray on loopback by switching off clusters of several machines, and with them
# `ray start --address`. This is Ray's way to have several nodes on one.
_RAY = """
import signal
from ray.cluster_utils import Cluster

node = {"node_ip_address": "127.0.0.1", "num_cpus": 2, "object_store_memory": 80_000_000}
cluster = Cluster()
cluster.add_node(gcs_server_port=6379, include_dashboard=False, **node)
cluster.add_node(**node)
print("both nodes are up", flush=True)
signal.pause()
"""
RAY_ADDRESS = "127.0.0.1:6379"


@contextlib.contextmanager
def ray_cluster(home, spared):
    """A head and a second node, with two CPUs each. Gives the environment that a client needs."""
    require(find_spec("ray"), "Ray is not installed")
    is_offline = os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0" and not any(
        name != "lo" and _is_up(name) for _, name in socket.if_nameindex()
    )
    require(is_offline, "Ray runs only under tests/bin/offline, which needs root")
    # With this file, Ray does not ask the clouds' metadata addresses where it is.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    env, log = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_MODE": "token"}, Path(home, "log")
    with log.open("w") as file:
        root = subprocess.Popen(
            [sys.executable, "-c", _RAY],
            env=os.environ | env | {"TMPDIR": home},
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    spared.append(root.pid)
    try:
        procs.until(lambda: root.poll() is not None or "nodes are up" in log.read_text(), 90)
        assert root.poll() is None, log.read_text()
        yield env
    finally:
        for pid in procs.below(root.pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        root.kill()
        root.wait()


def _is_up(interface):
    shown = subprocess.check_output(["ip", "link", "show", "up", "dev", interface])
    return bool(shown)


class Engine:
    def __init__(self, name, temporary, job=None):
        self.name = name
        self.job = job  # the user's own, for `here`
        self.is_batch = name in ("gridengine", "slurm")
        # Where the environment does not travel, this lets the leak check see the nodes' files.
        self._setup = [f"export TMPDIR={temporary}"] if name not in ("local", "slurm") else []

    def options(self, nodes=1, setup=(), **more):
        """For `add_pilot`."""
        options = {"nodes": nodes, "cpus": 2, "setup": [*self._setup, *setup]} | more
        if self.name == "ssh":
            options["host"] = [f"node{n + 1}" for n in range(nodes)]
        if self.name == "ray":
            options["address"] = RAY_ADDRESS
        return options

    def flags(self, prefix="", **given):
        """The engine's name and the same options, for the command line."""
        return f"{self.name} " + shlex.join(
            f"--{prefix}{name}={value}"
            for name, values in self.options(**given).items()
            for value in (values if isinstance(values, list) else [values])
        )

    def run_flags(self, **given):
        return f"--pilot {self.flags('pilot-', **given)}"

    def assert_gone(self):
        """At once: final means gone."""
        assert not (left := of_pilots()), left
        assert not self.is_batch or queue() == []
        assert not self.job or queue(states="R") == [self.job]


def pilot(service, number):
    return next(each for each in service.json("pilot list") if each["id"] == number)


def await_pilot(service, number, *states):
    return procs.until(lambda: (view := pilot(service, number))["state"] in states and view)


def await_state(held, state):
    """Of a Job or a Pilot."""
    procs.until(lambda: held.state == state)


def remove_run_directories(temporary):
    """Of processes that a scheduler killed. Only the next start on their node would clear them."""
    for name in os.listdir(temporary):
        shutil.rmtree(f"{temporary}/{name}")
