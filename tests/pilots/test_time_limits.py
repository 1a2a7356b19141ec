"""Jobs save their work before their pilot's time is up, and go on in the next."""

import subprocess
from pathlib import Path

import clusters
from clusters import await_sleepers, await_state
from support import cli, procs

# It needs three turns, and ends each of the first two only when it is told to.
CHECKPOINTING = """
[ "$(cat turns 2>/dev/null | wc -l)" = 2 ] && exit 0
trap 'echo $SEXTON_NODE >>turns; exit 85' TERM; sleep 600 & wait
"""


def test_each_job_has_its_whole_grace_and_can_be_retried(slurm, service):
    service.up("-j0")
    # One that is killed at the end of its grace has had as many turns as its grace has seconds.
    counting = "trap 'while :; do echo >>$SEXTON_JOB; sleep 1; done' TERM; sleep 600 & wait"
    jobs = [service.submit(counting, f"--cpus 0.5 --grace {grace}") for grace in (6.5, 2.5)]
    too_long = service.submit("true", "--grace 1m")
    service.ok(f"pilot add {slurm.flags(time='10s', margin='1s')}")
    assert clusters.await_pilot(service, 1, "done")["reason"] == "time limit"
    for job, grace in zip(jobs, (6.5, 2.5), strict=True):
        events = service.events(job)
        term, kill = (next(e["time"] for e in events if e.get("signal") == n) for n in (15, 9))
        assert kill - term > grace - 1
        assert Path(str(job)).exists()
        assert [service.job(job)[name] for name in ("state", "reason")] == [
            "cancelled",
            "preempted",
        ]
    assert (service.job(too_long)["state"], service.job(too_long)["attempts"]) == ("queued", 0)
    assert len(service.ids("retry --failed")) == 2


def test_a_job_that_checkpoints_goes_through_several_pilots(local):
    flags = local.run_flags(time="2.5s")
    done = cli.sexton(
        f"run {flags} --pilot-auto --requeue-on 85 --shell --literal --", CHECKPOINTING
    )
    assert done.returncode == 0, done.stderr
    assert len(set(Path("turns").read_text().split())) == 2


def test_what_the_engine_takes_away_is_preempted_and_what_its_user_cancels_is_not(slurm, pool):
    taken = pool.add_pilot("slurm", **slurm.options())
    plain, again = pool.command(clusters.SLEEP), pool.options(requeue_on=85).command(CHECKPOINTING)
    await_sleepers(2)
    subprocess.run(["scancel", *clusters.queue()], check=True)
    assert (plain.wait(30), plain.reason, taken.wait(30)) == ("cancelled", "preempted", "failed")
    assert (again.state, again.attempts) == ("queued", 1)
    again.cancel()

    cancelled = pool.add_pilot("slurm", **slurm.options())
    job = pool.command(clusters.SLEEP)
    await_sleepers(1)
    cancelled.cancel()
    assert (job.wait(30), job.reason, cancelled.wait(30)) == ("cancelled", "cancel", "done")


def test_a_grace_that_no_pilot_has_room_for_is_refused(slurm, wrap):
    submits = wrap("sbatch")
    done = cli.sexton(f"run {slurm.run_flags(time='10m')} --grace 20m -- true")
    assert (done.returncode, submits(), done.stderr.count(b"\n")) == (2, [], 1)
    assert b"raise --pilot-time" in done.stderr
    done = cli.sexton(f"run {slurm.run_flags(time='10m', margin='10m')} -- true")
    assert (done.returncode, submits(), b"shorter margin" in done.stderr) == (2, [], True)


def test_the_time_for_which_slurm_suspends_a_pilot_is_no_run_time(slurm, pool):
    pool.add_pilot("slurm", **slurm.options())
    job = pool.options(timeout=4).command(f"touch began; {cli.wait_for_file('go')}; sleep 0.3")
    await_state(job, "running")
    procs.until(Path("began").exists)
    subprocess.run(["scontrol", "suspend", *clusters.queue()], check=True)
    subprocess.run(["sleep", "4"], check=True)  # the subject of this test
    Path("go").touch()
    subprocess.run(["scontrol", "resume", *clusters.queue()], check=True)
    assert job.wait(30) == "done"
