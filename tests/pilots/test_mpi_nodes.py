"""Jobs that start once and reach their other nodes through mpirun or srun."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from glob import glob
from pathlib import Path

import cloudpickle
import clusters
import pytest
from clusters import WITH_DAEMON, await_sleepers
from support import cli, mpi, procs

import sexton

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def leftovers():
    names = ("orted", "prted", "hydra_pmi_proxy", "mpirun", "mpi/client.py", "mpi_rank", "ranks.py")
    return [procs.command(pid) for name in names for pid in clusters.processes(name)]


def test_mpirun_on_several_nodes(engine, interface, pool, wrap, monkeypatch):
    pool.add_pilot(engine.name, **engine.options(nodes=2))
    procs.until(lambda: len(pool.nodes()) == 2, 60)
    logins = wrap("ssh")
    once = pool.options(nodes=2, launch="once", grace=0.2)
    for kind in mpi.KINDS:
        words = mpi.set_up(monkeypatch, kind)
        # These two share the pilot, and the first is killed.
        hanging = once.command([*words, "hang"])
        ranks = mpi.ranks(once.command(f"export ADDED=1; {shlex.join(words)}"))
        assert [(each["added"], each["threads"]) for each in ranks] == [("1", "1")] * 2
        if engine.name not in ("local", "ray"):  # whose nodes have one host name
            assert len({each["node"] for each in ranks}) == 2
        await_sleepers(4)
        hanging.kill()
        assert hanging.wait(30) == "cancelled"
        assert (clusters.sleepers(), leftovers()) == ([], [])
    assert (logins(), pool.audit()) == ([], [])


def test_ranks_have_their_grace_to_save(slurm, interface, pool, monkeypatch):
    pilot = pool.add_pilot("slurm", **slurm.options(nodes=2))
    once = pool.options(nodes=2, cpus=0.25, launch="once", grace="1m", requeue_on=85)
    jobs = []
    for kind in mpi.KINDS:
        Path(kind).mkdir()
        with contextlib.chdir(kind):
            jobs.append(once.command(f"{shlex.join(mpi.set_up(monkeypatch, kind))} save; exit"))
    saving = "trap 'touch told$SLURM_PROCID' TERM; touch up$SLURM_PROCID; "
    Path("srun").mkdir()
    srun = ["srun", "sh", "-c", f"{saving}{cli.wait_for_file('saved')}; exit 85"]
    jobs.append(once.options(cwd="srun").command(srun))
    procs.until(lambda: len(glob("*/up?")) == 2 * len(jobs), 60)
    pilot.cancel()
    procs.until(lambda: len(glob("*/told?")) == 2 * len(jobs))
    with pytest.raises(TimeoutError):
        pilot.wait(1)
    assert [job.state for job in jobs] == ["stopping"] * len(jobs)
    for directory in (*mpi.KINDS, "srun"):
        Path(directory, "saved").touch()
    assert (pilot.wait(30), leftovers()) == ("done", [])
    assert [(job.state, job.attempts) for job in jobs] == [("queued", 1)] * len(jobs)


def where(fails=None):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.rank == fails:
        raise KeyError(os.environ["SEXTON_NODE"])
    return world.gather((os.uname().nodename, os.environ["CUDA_VISIBLE_DEVICES"]))


@pytest.mark.parametrize("kind", mpi.KINDS)
def test_a_function_on_several_nodes(kind, ssh, interface, pool, monkeypatch):
    mpi.set_up(monkeypatch, kind)
    pool.add_pilot("ssh", **ssh.options(nodes=2, cpus=3, gpus=2))
    procs.until(lambda: len(nodes := pool.nodes()) == 2 and nodes)
    pool.options(gpus=1, node="node1.p1").command(clusters.SLEEP)
    await_sleepers(1)
    ranks = pool.options(mpi=True, nodes=2, cpus=2, gpus=1, grace=0.2)
    found = ranks.submit(where).result(60)
    assert sorted(found) == [("node1", "1")] * 2 + [("node2", "0")] * 2
    job = ranks.submit(where, fails=3)
    error = job.exception(60)
    assert (type(error), error.args, leftovers()) == (KeyError, (job.node,), [])


def test_ranks_find_their_files_on_nodes_that_share_none(
    ssh, interface, pool, tmp_path, monkeypatch
):
    (own := tmp_path / "own").mkdir()
    python = tmp_path / "python"
    hide = f'mount -t tmpfs tmpfs {own} && TMPDIR={own} exec {sys.executable} "$@"'
    python.write_text(f'#!/bin/sh\nexec unshare --mount sh -c {shlex.quote(hide)} sh "$@"\n')
    python.chmod(0o755)
    pool.add_pilot("ssh", **ssh.options(nodes=2, python=python))
    for kind in mpi.KINDS:
        words = mpi.set_up(monkeypatch, kind)
        ranks = mpi.ranks(pool.options(nodes=2, launch="once", files="ranks.py").command(words))
        assert [each["files"] for each in ranks] == [["ranks.py"]] * 2


def test_only_the_job_may_launch_and_only_on_its_nodes(ssh, service):
    controller = service.up("-j0")
    for hosts in ("node3", "node1,node2"):
        service.ok(f"pilot add {ssh.flags()} --nodes {hosts.count('node')}".replace("node1", hosts))
    procs.until(lambda: len(service.json("nodes")) == 3)
    script = f"""
        other=$(tail -n1 "$SEXTON_HOSTFILE"); echo "$SEXTON_HOSTS $(wc -l <"$SEXTON_HOSTFILE")"
        "$HYDRA_LAUNCHER_EXEC" node3 touch intruded; echo $?
        export -p >variables; {cli.wait_for_file("go")}
        touch asking; "$HYDRA_LAUNCHER_EXEC" -x "$other" 'echo $SEXTON_RANK >>ran; exit 7'; echo $?
    """
    job = service.submit(script, "--nodes 2 --cpus 2 --launch once")
    procs.until(lambda: Path("variables").exists() and Path("variables").read_text())
    stranger = (
        '. ./variables; "$HYDRA_LAUNCHER_EXEC" "$(tail -n1 "$SEXTON_HOSTFILE")" touch intruded'
    )
    done = subprocess.run(["sh", "-c", stranger], capture_output=True)
    assert (done.returncode, b"only a job" in done.stderr) == (255, True)

    os.kill(controller, signal.SIGKILL)
    Path("go").touch()
    procs.until(Path("asking").exists)
    service.up("")
    service.ok(f"wait {job}")
    hosts, *rest = service.ok(f"logs {job}").split()
    assert (sorted(hosts.split(",")), rest) == (["node1", "node2"], ["4", "255", "7"])
    assert (Path("ran").read_text(), Path("intruded").exists()) == ("1\n", False)

    three = service.submit("true", "--nodes 3 --launch once")
    assert "needs 3 nodes of one pilot" in service.job(three)["why"]
    service.ok(f"wait {service.submit('true', '--nodes 3')}")


def test_srun_keeps_to_the_grant_and_its_tasks_end_with_the_job(slurm, pool):
    pool.add_pilot("slurm", **slurm.options(nodes=3))
    procs.until(lambda: len(pool.nodes()) == 3, 60)
    pool.options(cpus=2, node="node1.p1").command(["sleep", "601"])
    once = pool.options(nodes=2, cpus=2, launch="once", grace=0.2)
    runs = {
        "srun": "2 2 3 3",
        "srun --ntasks-per-node=1": "2 3",
        "srun -N2 -n2 --export=NONE": "2 3",
        "/usr/bin/srun": "2 2 3 3",
    }
    show = "/bin/sh -c 'echo ${SEXTON_NODE#node}' | cut -c1 | sort | xargs"
    done = once.command("; ".join(f"{run} {show}" for run in runs)).result(60)
    assert (done.stdout.decode().splitlines(), done.stderr) == (list(runs.values()), b"")
    single = pool.options(node="node3.p1", pin=True).command("srun -n1 sh -c 'hostname; nproc'")
    assert single.result(60).stdout == b"node3\n1\n"

    inner = "id=$(sbatch --parsable --wrap true); squeue -h -j $id -o '%C <%n>'; scancel $id"
    assert once.command(inner).result(30).stdout == b"1 <>\n"

    job = once.command(["srun", "sh", "-c", WITH_DAEMON])
    await_sleepers(8)
    job.kill()
    assert (job.wait(30), clusters.sleepers()) == ("cancelled", [])
    daemon = ["srun", "sh", "-c", WITH_DAEMON.rpartition(";")[0]]
    assert pool.options(grace=0.2).submit(subprocess.call, daemon).result(60) == 0
    assert clusters.sleepers() == []

    job = pool.command(["srun", "sh", "-c", WITH_DAEMON])
    await_sleepers(2)
    srun = min(clusters.processes("srun --exclude"))
    os.kill(procs.parent(srun), signal.SIGKILL)  # its keeper
    assert isinstance(job.exception(30), sexton.JobLost)
    assert clusters.sleepers() == []
