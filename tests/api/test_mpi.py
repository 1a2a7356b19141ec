"""MPI and pinning on one machine. Several nodes are in tests/pilots/test_mpi_nodes.py."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import cloudpickle
import pytest
from support import cli, mpi, procs

import sexton
from sexton.agent import pinning

cloudpickle.register_pickle_by_value(sys.modules[__name__])

CPUS = sorted(os.sched_getaffinity(0))
CORES = pinning.find_cores(set(CPUS))


@pytest.mark.parametrize("kind", mpi.KINDS)
def test_mpirun_has_the_jobs_cpus_and_binds_only_within_them(kind, here, monkeypatch):
    launcher, *program = mpi.set_up(monkeypatch, kind)
    with sexton.Pool(3) as pool:
        three = mpi.ranks(pool.options(cpus=3).command([launcher, *program]))
        assert [(each["cpus"], each["threads"]) for each in three] == [(CPUS, "1")] * 3
        assert len(mpi.ranks(pool.command([launcher, "-n", "2", *program]))) == 2

        pinned = pool.options(pin=True)
        first = pinned.command(f"echo $SEXTON_PINNED >first; {cli.wait_for_file('go')}")
        taken = procs.until(lambda: Path("first").exists() and Path("first").read_text())
        bound = mpi.ranks(pinned.command([launcher, "--bind-to", "core", *program]))
        Path("go").touch()
        first.result(30)
    assert len(bound) == 1
    assert tuple(bound[0]["cpus"]) in {core.cpus for core in CORES}
    assert set(bound[0]["cpus"]).isdisjoint(map(int, taken.split(",")))


def total(numbers):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    print("rank", world.rank, flush=True)
    sexton.report(world.rank)
    return world.rank, world.size, world.allreduce(sum(numbers[world.rank :: world.size])), numbers


def fail_in_last_rank(how):
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.rank == world.size - 1:
        if how == "crash":
            os.kill(os.getpid(), 9)
        raise KeyError(how)
    world.barrier()


@pytest.mark.parametrize("kind", mpi.KINDS)
def test_a_function_runs_in_a_rank_for_each_cpu(kind, here, monkeypatch, capfd):
    mpi.set_up(monkeypatch, kind)
    numbers = list(range(200_000))
    with sexton.Pool(2) as pool:
        ranks = pool.options(mpi=True, cpus=2, grace=0.2)
        job = ranks.submit(total, pool.submit(list, range(200_000)))
        assert (job.result(60), job.progress) == ((0, 2, sum(numbers), numbers), 0)
        error = ranks.submit(fail_in_last_rank, "x" * 500_000).exception(60)
        assert (type(error), error.args) == (KeyError, ("x" * 500_000,))
        assert "in MPI rank 1" in error.__notes__[0]
        assert isinstance(ranks.submit(fail_in_last_rank, "crash").exception(60), sexton.JobCrashed)
        assert procs.running("mpi_rank") == []
    assert {"rank 0", "rank 1"} <= set(capfd.readouterr().out.splitlines())


def test_a_launcher_of_another_mpi_or_none_is_an_error(pool, here, monkeypatch):
    mpi.set_up(monkeypatch, "mpich")
    ranks = pool.options(mpi=True, cpus=2, grace=0.2)
    other = mpi.KINDS["openmpi4"][0]
    with pytest.raises(sexton.JobError, match=r"another MPI than mpi4py's.* 1 ranks, and not 2"):
        ranks.options(env={"SEXTON_MPIEXEC": other}).submit(total, [1]).result(60)
    with pytest.raises(sexton.JobError, match=r"nowhere.*install MPI"):
        ranks.options(env={"SEXTON_MPIEXEC": "nowhere"}).submit(total, [1]).result(60)


def test_bad_options(pool):
    with pytest.raises(ValueError, match="must be 'each' or 'once'"):
        pool.options(launch="twice")
    with pytest.raises(ValueError, match="mpi is for a function"):
        pool.options(mpi=True).command("true")
    with pytest.raises(ValueError, match="an actor is one process"):
        pool.options(mpi=True).actor(dict)
    many = len(CPUS) + 1
    done = cli.sexton(f"run -j{many} --cpus {many} --pin -- true")
    assert done.returncode == 2
    assert f"needs {many} pinned CPUs, but the largest node has".encode() in done.stderr
    done = cli.sexton("run --dry-run --nodes 2 --shell -- 'cd x && /opt/bin/mpirun ./solver'")
    assert b"mpirun starts anew on each of the job's 2 nodes" in done.stderr
    assert cli.sexton("run --dry-run --nodes 2 --launch each -- mpirun ./solver").stderr == b""


def test_the_host_file_has_a_line_for_each_cpu_and_outlasts_a_cleaner(pool, temporary):
    two = pool.options(cpus=1.5)
    show = (
        f'{cli.wait_for_file("$SEXTON_HOSTFILE")}; echo "$SEXTON_HOSTFILE"; cat "$SEXTON_HOSTFILE"'
    )
    path, *hosts = two.command(show).result(30).stdout.decode().split()
    assert hosts == [os.uname().nodename] * 2
    subprocess.run(["rm", "-r", Path(path).parents[1]], check=True)
    assert two.command(show).result(30).stdout.decode().split() == [path, *hosts]


def cores_beside(directory, count):
    """Returns only once so many pinned jobs run at the same time."""
    Path(directory, str(os.getpid())).touch()
    procs.until(lambda: len(os.listdir(directory)) >= count)
    return sorted(os.sched_getaffinity(0))


def test_pinned_jobs_share_no_core_also_between_pools(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
    with sexton.Pool(2 * len(CPUS)) as pool, sexton.Pool(1) as other:
        pinned = pool.options(pin=True)
        jobs = [
            each.options(pin=True).submit(cores_beside, tmp_path / "a", 2) for each in (pool, other)
        ]
        assert set(jobs[0].result(30)).isdisjoint(jobs[1].result(30))

        hold = f"taskset -cp $$ >$SEXTON_JOB; {cli.wait_for_file('../go')}"
        holders = [pinned.options(cwd=tmp_path / "b").command(hold) for _ in CORES]
        last = pinned.submit(os.sched_getaffinity, 0)
        assert sorted(pool.submit(os.sched_getaffinity, 0).result(30)) == CPUS
        procs.until(lambda: all(each.state == "running" for each in holders))
        assert (last.state, pool.audit()) == ("queued", [])
        (tmp_path / "go").touch()
        assert tuple(sorted(last.result(30))) in {core.cpus for core in CORES}
        assert [each.wait(30) for each in holders] == ["done"] * len(CORES)
        line = shlex.join([sys.executable, "-c", "import os; print(len(os.sched_getaffinity(0)))"])
        assert int(pool.command(line).result(30).stdout) == len(CPUS)
    lists = {path.read_text().split()[-1] for path in (tmp_path / "b").iterdir()}
    assert len(lists) == len(CORES)


def test_cores_are_whole_and_keep_to_one_numa_node(tmp_path):
    """Two NUMA nodes of four cores, whose threads are numbered 8 apart."""
    for cpu in range(16):
        (topology := tmp_path / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    for node, cpus in enumerate(["0-3,8-11", "4-7,12-15"]):
        (tmp_path / f"node/node{node}").mkdir(parents=True)
        (tmp_path / f"node/node{node}/cpulist").write_text(f"{cpus}\n")
    (tmp_path / "node/online").write_text("0-1\n")
    cores = pinning.find_cores(set(range(16)) - {0, 8}, str(tmp_path))

    def chosen(count):
        return [core.cpus for core in pinning.choose(cores, count)]

    assert chosen(2) == [(1, 9), (2, 10)]
    assert chosen(4) == [(4, 12), (5, 13), (6, 14), (7, 15)]
    assert chosen(5) == [*chosen(4), (1, 9)]
