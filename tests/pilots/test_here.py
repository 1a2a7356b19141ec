"""Pilots in the allocation that the client runs in. The suite for every engine has them too."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import clusters
import pytest
from clusters import WITH_DAEMON, await_sleepers, queue
from support import cli, procs

# Runs twice in one allocation. It ends with jobs that only the end of that allocation stops.
CLIENT = f"""
import json, os, sys, sexton

with sexton.Pool(0) as pool:
    nodes = int(sys.argv[1])
    first = pool.add_pilot("here")
    pool.options(nodes=nodes, timeout="5m").command("true").result(60)
    too_long = pool.options(timeout="10m").command("true")
    totals = {{each["name"]: each["total"] for each in pool.nodes()}}
    first.kill()
    seen = [totals, first.wait(30), too_long.state]
    too_long.cancel()
    pool.add_pilot("here")
    print(json.dumps(seen), file=open("seen", "w"), flush=True)
    pool.options(nodes=nodes, grace="1m").command({WITH_DAEMON!r}).wait()
"""


@pytest.mark.parametrize(
    ("scheduler", "flags", "cpus"),
    [
        ("slurm", "--ntasks=3 --mem-per-cpu=1000 --time=10", [2, 1]),
        pytest.param(
            "gridengine", "-pe mpi 3 -l h_rt=600,h_rss=1000M", [2, 1], marks=pytest.mark.gridengine
        ),
        pytest.param("gridengine", "-l s_rt=600,h_rss=1000M", [1], marks=pytest.mark.gridengine),
    ],
    indirect=["scheduler"],
)
def test_agents_have_what_the_job_has_and_end_with_it(scheduler, flags, cpus, temporary):
    """The other scheduler's variables are those that a job would inherit from one of its jobs."""
    Path("client.py").write_text(CLIENT)
    stale = "JOB_ID=77 NSLOTS=9 SGE_JOB_SPOOL_DIR=/tmp"
    if scheduler.name == "gridengine":
        stale = "SLURM_JOB_ID=77 SLURM_CPUS_ON_NODE=9 SLURM_JOB_END_TIME=1"
    job = clusters.submit_script(flags, f"{stale} {sys.executable} client.py {len(cpus)}")
    await_sleepers(2 * len(cpus))
    totals, state, too_long = json.loads(Path("seen").read_text())
    sizes = sorted(((each["cpus"], each["memory"]) for each in totals.values()), reverse=True)
    assert sizes == [(count, count * 1000 << 20) for count in cpus]
    assert (state, too_long, queue()) == ("killed", "queued", [job])
    clusters.delete(job)
    procs.until(lambda: not (queue() or clusters.of_pilots() or clusters.processes("sexton.")))
    clusters.remove_run_directories(temporary)


def test_bad_requests_a_second_pilot_and_a_killed_srun(in_allocation, pool, temporary):
    for options, words in [
        ({"nodes": 3}, "has 2; leave it out"),
        ({"cpus": 3}, "has 2 on node1"),
        ({"hosts": "node3"}, "no node node3; it has node1, node2"),
        ({"auto": True}, "cannot be automatic"),
    ]:
        with pytest.raises(ValueError, match=words):
            pool.add_pilot("here", **options)
    before = set(os.listdir(temporary))
    pilot = pool.add_pilot("here", hosts="node2")
    job = pool.options(grace="1h").command(WITH_DAEMON)
    await_sleepers(2)
    assert [each["name"] for each in pool.nodes()] == ["node2.p1"]
    second = pool.add_pilot("here")
    assert (second.wait(30), "pilot 1 already has agents" in second.reason) == ("failed", True)
    for pid in clusters.processes("srun --jobid"):
        if procs.command(pid).startswith("srun"):
            os.kill(pid, signal.SIGKILL)
    assert pilot.wait(30) == "failed"
    in_allocation.assert_gone()
    assert job.wait(5) in ("cancelled", "failed")
    # Slurm may kill the guard and the agent together. Only the next start there would clear up.
    for name in set(os.listdir(temporary)) - before:
        shutil.rmtree(f"{temporary}/{name}", ignore_errors=True)


def test_outside_an_allocation_nothing_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("JOB_ID", "5")  # as a CI system may
    done = cli.sexton("run --pilot here --state state -- touch ran")
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1)
    assert b"inside sbatch, salloc or qsub" in done.stderr
    assert list(tmp_path.iterdir()) == []


# In a cluster of its own, which binds tasks to cores and has two devices on each node as its GPUs.
BINDING = r"""
cd /run/cluster/slurm
sed -i 's,task/none,task/affinity\nTaskPluginParam=Cores,' slurm.conf
sed -i 's/^NodeName.*/GresTypes=gpu\n& Gres=gpu:2/' slurm.conf
printf 'Name=gpu File=/dev/%s\n' null zero >gres.conf
scontrol shutdown
while ps -C slurmd,slurmctld >/dev/null; do sleep 0.05; done
/usr/sbin/slurmctld
for n in 1 2 3; do /usr/sbin/slurmd -N node$n; done
cd /
show='echo $(env -u OMP_NUM_THREADS nproc) $CUDA_VISIBLE_DEVICES'
"$@" run --pilot slurm --pilot-cpus 2 --pilot-gpus 1 --gpus 1 -- sh -c "$show"
salloc -Q -N1 -n2 --gpus-per-task=1 "$@" run --pilot here --gpus 2 -- sh -c "$show"
"""


def test_an_agent_has_all_its_cpus_and_gpus_where_tasks_are_bound(slurm):
    clusters.require(len(os.sched_getaffinity(0)) >= 2, "needs 2 CPUs")
    box = Path(__file__).parents[1] / "bin/with-slurm"
    argv = [box, "bash", "-c", BINDING, "bash", *cli.COMMAND]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=100)
    assert done.stdout.splitlines() == ["2 0", "2 0,1"], done.stderr
