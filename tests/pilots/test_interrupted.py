"""Jobs that exit 0 when their pilot is taken away are not done."""

import os
import shutil
import signal
import subprocess
import time

import clusters
import pytest
from clusters import SLEEP, await_sleepers, queue
from support import cli, procs

OBLIGING = [
    f"trap 'exit 0' TERM USR1; {SLEEP} & wait",
    f"trap : TERM USR1; sh -c 'trap : TERM USR1; {SLEEP}; true'; true",
    f"(trap '' TERM USR1; exec sleep 601) & trap 'exit 0' TERM USR1; {SLEEP} & wait",
]


def start_obliging_jobs(pool, tmp_path):
    """They fill three nodes of two CPUs."""

    def work():
        stopped = []
        for signum in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(signum, lambda *_: stopped.append(True))
        (tmp_path / "began").touch()
        while not stopped:
            time.sleep(0.001)
        return "partial"

    procs.until(lambda: len(pool.nodes()) == 3)
    view = pool.options(grace=0.2)
    jobs = [view.options(nodes=2).command(OBLIGING[0]), *map(view.command, OBLIGING)]
    jobs.append(view.submit(work))
    await_sleepers(5)
    procs.until((tmp_path / "began").exists)
    return jobs


@pytest.mark.parametrize(
    "how", ["scancel", "scancel --signal=TERM", "scancel --full --signal=TERM", "cancel"]
)
def test_none_is_done_however_slurm_ends_the_pilot(slurm, pool, tmp_path, temporary, how):
    before = set(os.listdir(temporary))
    pilot = pool.add_pilot("slurm", nodes=3, cpus=2)
    finished = pool.command("true")
    finished.result(60)
    jobs = start_obliging_jobs(pool, tmp_path)
    if how == "cancel":
        pilot.cancel()
    else:
        subprocess.run([*how.split(), *queue()], check=True)
    ends = {(job.wait(60), job.reason) for job in jobs}
    # With --full, srun kills the agents before they can report.
    reason = "cancel" if how == "cancel" else "preempted"
    assert ends <= {("cancelled", reason), *[("failed", "lost")] * ("--full" in how)}
    assert finished.state == "done"
    pilot.wait(30)
    if "--full" in how:  # only the next start on those nodes would clear up
        for name in set(os.listdir(temporary)) - before:
            shutil.rmtree(f"{temporary}/{name}")


def test_the_signal_that_sbatch_was_asked_to_warn_with(slurm, pool, tmp_path):
    pool.add_pilot("slurm", nodes=3, cpus=2, time="1h", args=["--signal=USR1@60"])
    jobs = start_obliging_jobs(pool, tmp_path)
    subprocess.run(["scancel", "--signal=USR1", *queue()], check=True)
    assert {job.wait(60) for job in jobs} == {"cancelled"}


def test_any_other_signal_is_the_jobs_own_business(slurm, pool):
    pool.add_pilot("slurm")
    job = pool.command(OBLIGING[0])
    await_sleepers(1)
    subprocess.run(["scancel", "--signal=USR1", *queue()], check=True)
    assert job.wait(30) == "done"


def test_a_run_inside_an_allocation_resumes_what_scancel_cut_short(slurm, tmp_path):
    script = f"[ -e again ] && echo whole && exit; {OBLIGING[0]}"
    line = ("run -j2 --range 1-2 --state state -- sh -c", script, "sh", "{}")
    batch = "#!/bin/sh\nexec " + subprocess.list2cmdline(cli.words(*line))
    subprocess.run(["sbatch", "-c2"], input=batch.encode(), check=True)
    await_sleepers(2)
    subprocess.run(["scancel", *queue()], check=True)
    procs.until(lambda: not (queue() or clusters.processes(os.fspath(tmp_path / "state"))))
    (tmp_path / "again").touch()
    assert cli.sexton(*line).stdout == b"whole\nwhole\n"
