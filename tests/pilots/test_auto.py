"""Pilots that are requested while jobs wait."""

import os
import signal

import clusters
from clusters import await_state
from support import cli, procs


def made(pool):
    return pool.pilots()[1:]


def test_up_to_max_and_given_back_when_idle(slurm, pool, tmp_path):
    request = pool.add_pilot("slurm", cpus=1, auto=True, max=2, idle=0.5)
    assert (request.state, made(pool)) == ("pending", [])
    jobs = [pool.command(cli.wait_for_file("go")) for _ in range(6)]
    procs.until(lambda: sum(job.running() for job in jobs) == 2)
    assert len(made(pool)) == len(clusters.queue()) == 2
    (tmp_path / "go").touch()
    assert [job.wait(30) for job in jobs] == ["done"] * 6
    assert [(each.wait(30), each.reason) for each in made(pool)] == [("done", "idle")] * 2
    slurm.assert_gone()
    assert pool.command("true").wait(30) == "done"
    assert len(made(pool)) == 3


def test_cancelling_the_request_ends_its_pilots(local, pool):
    request = pool.add_pilot("local", cpus=1, auto=True, max=5)
    job = pool.command(clusters.SLEEP)
    await_state(job, "running")
    request.cancel()
    assert request.wait(30) == "done"
    assert [each.state for each in made(pool)] == ["done"]
    local.assert_gone()


def test_refusals_back_off_and_pause_with_slurms_words(slurm, service):
    service.up("-j0")
    service.ok("pilot add slurm --auto -- --partition=nope")
    job = service.submit("true")
    reason = clusters.await_pilot(service, 1, "failed")["reason"]
    assert "paused after 3 failures" in reason
    assert "invalid partition" in reason
    times = [each["time"] for each in service.events() if each.get("engine") == "slurm"][1:]
    assert len(times) == 3
    assert times[1] - times[0] >= 1.9
    assert times[2] - times[1] >= 3.9
    assert service.job(job)["state"] == "queued"


def test_a_run_whose_pilots_die_at_start_fails_with_their_log():
    setup = "--pilot-setup 'echo no such module; false'"
    done = cli.sexton(f"run --pilot local --pilot-auto {setup} -- true")
    assert done.returncode == 1
    assert b"paused after 3 failures" in done.stderr
    assert b"no such module" in done.stderr


def test_no_pilot_is_requested_for_a_job_that_none_could_fit(pool):
    request = pool.add_pilot("local", cpus=1, time="1m", auto=True)
    for options, words in [({"cpus": 2}, "cpus=2"), ({"timeout": "1h"}, "too long")]:
        job = pool.options(**options).command("true")
        procs.until(lambda words=words: words in (request.reason or ""))
        job.cancel()
        job.wait(30)
    assert made(pool) == []


def test_a_run_fails_when_its_pilots_turn_out_too_small(slurm):
    done = cli.sexton("run --pilot slurm --pilot-auto --cpus 2 -- true")
    assert done.returncode == 1
    assert b"no such pilot could run" in done.stderr


def test_pilots_are_replaced_at_their_time_limit_and_no_attempt_is_used_up(service):
    service.up("-j0")
    service.ok("pilot add local --cpus 1 --time 6s --auto")
    service.ok("submit --timeout 2s --range 1-8 -- sleep 0.3{}")
    service.ok("wait --all")
    jobs = service.json("list")
    assert [(job["state"], job["attempts"]) for job in jobs] == [("done", 1)] * 8
    assert len({job["node"] for job in jobs}) > 1


def test_a_planned_stop_does_not_count_against_a_reentrant_job(pool):
    pool.add_pilot("local", cpus=1, auto=True)
    job = pool.options(reentrant=True).command(f"[ $SEXTON_ATTEMPT -gt 6 ] || {clusters.SLEEP}")
    for _ in range(6):
        clusters.await_sleepers(1)
        made(pool)[-1].cancel()
        procs.until(lambda: not clusters.sleepers())
    assert job.wait(30) == "done"


def test_a_request_outlives_its_controller(service):
    controller = service.up("-j0")
    service.ok("pilot add local --cpus 1 --auto")
    os.kill(controller, signal.SIGKILL)
    procs.until(lambda: not procs.alive(controller))
    service.up("")
    service.ok(f"wait {service.submit('true')}")
    assert "joined as" in service.ok("pilot logs 1")
