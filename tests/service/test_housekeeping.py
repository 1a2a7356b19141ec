"""The prolog before each attempt, and the housekeeping after it, on one node."""

import os
import signal
import time

import pytest
from support import cli, procs
from support.holdings import (
    LISTEN,
    all_is_free,
    began,
    busy,
    flag,
    gate,
    join,
    kill,
    let_go,
    lines,
    node,
    releases,
    until_state,
)

import sexton

HELD = flag("housekeeping", f"echo $SEXTON_JOB >>kept; {gate('hk$SEXTON_JOB')}")


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def log(word):
    return f"echo {word} $SEXTON_JOB $SEXTON_NODE >>log"


def test_both_run_around_every_attempt_however_it_ends():
    with sexton.Pool(1, prolog=log("before"), housekeeping=["sh", "-c", log("after")]) as pool:
        name = node(pool)["name"]
        jobs = [
            pool.submit(int),
            pool.submit(int, "x"),
            pool.submit(os.abort),
            pool.options(retries=1).command("false"),
            pool.options(timeout=0.1).submit(time.sleep, 600),
            pool.command(gate("a")),
            pool.command("true"),
        ]
        began("a")
        jobs[6].cancel()
        jobs[5].kill()
    reasons = [None, "exception", "signal", "exit", "timeout", "kill", "cancel"]
    assert [job.reason for job in jobs] == reasons
    assert lines("log") == [
        f"{word} {job} {name}" for job in (1, 2, 3, 4, 4, 5, 6) for word in ("before", "after")
    ]


def test_the_job_is_final_but_not_free_until_housekeeping_and_all_it_started_are_gone(containment):
    daemon = "setsid sleep 600 &"
    with sexton.Pool(1, prolog=daemon, housekeeping=f"{daemon} {gate('hk')}") as pool:
        first, second = pool.submit(procs.running, "sleep 600", os.getpid()), pool.command("true")
        assert [pid for pid in first.result(30) if pid != os.getpid()] == []
        began("hk")
        [sleeper] = cli.sleepers(1)
        [holder] = node(pool)["holders"]
        assert (holder["job"], holder["state"], second.state) == (1, "housekeeping", "queued")
        assert pool.audit() == []
        let_go("hk")
        assert (second.wait(30), procs.alive(sleeper)) == ("done", False)


FAILURES = [
    ("echo noise; echo no scratch >&2; exit 3", "failed: exit status 3: no scratch"),
    ("seq 100000; echo no scratch; kill -9 $$", "SIGKILL: 99999 100000 no scratch"),
    ("echo mounting; sleep 600", "timed out after 1 s: mounting"),
    (["/no/such/script"], "failed: cannot run '/no/such/script': No such file or directory"),
    (r"printf '\377\033[2J' >&2; false", "[2J"),
]


@pytest.mark.parametrize(("script", "words"), FAILURES)
@pytest.mark.parametrize("hook", ["prolog", "housekeeping"])
def test_a_failure_drains_the_node_with_the_last_words(hook, script, words, capfd):
    hooks = {"housekeeping": log("after"), hook: script}
    with sexton.Pool(1, hook_timeout=1 if "sleep" in script else 30, **hooks) as pool:
        job = pool.command("touch ran")
        reason = until_state(pool, "drained")["reason"]
        assert f"job 1, the {hook} " in reason and reason.endswith(words)
        assert reason.isprintable()
        all_is_free(pool)
    if hook == "prolog":
        assert (job.state, job.reason, os.listdir()) == ("failed", "prolog", ["log"])
        assert isinstance(job.exception(), sexton.JobError) and words in str(job.exception())
    else:
        assert job.state == "done"
    assert words in capfd.readouterr().err


def test_a_pool_whose_only_node_is_drained_does_not_wait_for_ever():
    with sexton.Pool(1, housekeeping="echo disk full; false") as pool:
        jobs = [pool.command("true") for _ in range(3)]
    assert jobs[0].state == "done"
    assert all("disk full" in str(job.exception(0)) for job in jobs[1:])


def test_a_cancel_ends_the_prolog_and_drains_nothing():
    with sexton.Pool(1, prolog="exec sleep 600", housekeeping=log("after")) as pool:
        job = pool.command("touch ran")
        [pid] = cli.sleepers(1)
        job.cancel()
        assert (job.wait(30), procs.alive(pid)) == ("cancelled", False)
        all_is_free(pool)
        assert (node(pool)["state"], os.listdir()) == ("up", ["log"])


def test_closing_kills_housekeeping_at_its_timeout():
    pool = sexton.Pool(1, housekeeping="exec sleep 600")
    pool.command("true").result(30)
    cli.sleepers(1)
    pool.close(timeout=0.1)
    assert procs.below() == []


@pytest.mark.parametrize("state", ["", "--state kept"])
def test_run_waits_for_the_last_housekeeping_and_stops_at_a_failure(state):
    hooks = f"{flag('prolog', 'echo before >>log')} {flag('housekeeping', 'echo after >>log')}"
    assert cli.sexton(f"run -j1 {state} {hooks} -- true ::: a b").returncode == 0
    assert lines("log") == ["before", "after"] * 2
    failing = flag("housekeeping", "echo disk full; false")
    done = cli.sexton(f"run -j1 {state} {failing} -- echo ::: c d e")
    assert (done.returncode, done.stdout) == (1, b"c\n")
    assert b"disk full" in done.stderr
    assert cli.sexton(f"run -j1 {state} -- echo ::: d e").stdout == b"d\ne\n"
    last = cli.sexton(f"run {state} {failing} -- true")
    assert last.returncode == 1
    assert b"the housekeeping failed: exit status 1: disk full" in last.stderr


def test_housekeeping_is_listed_and_killed_by_job_by_node_or_all(service):
    service.up(f"-j3 --name here {LISTEN} {HELD}")
    with sexton.connect() as pool:
        join(service, pool, ["far"], f"-j1 {HELD}")
        for name in ("here", "here", "here", "far"):
            pool.options(node=name).command("true").result(30)
        began("hk1", "hk2", "hk3", "hk4")
        listed = service.json("housekeeping list")
        assert [(each["job"], each["pending"], each["released"]) for each in listed] == [
            (1, ["here"], []), (2, ["here"], []), (3, ["here"], []), (4, ["far"], []),
        ]  # fmt: skip
        assert all(0 < each["age"] < 600 for each in listed)
        assert service.ok("housekeeping list").split()[:3] == ["JOB", "AGE", "PENDING"]
        waiting = pool.command("true").id
        assert "housekeeping" in service.job(waiting)["why"]
        service.ok(f"cancel {waiting}")
        for bad in ("", "1 --all", "99", "nowhere"):
            assert cli.sexton(f"housekeeping kill {bad}").returncode == 2
        for target, left in (("2", [1, 3, 4]), ("far", [1, 3]), ("--all", [])):
            service.ok(f"housekeeping kill {target}")
            assert [each["job"] for each in service.json("housekeeping list")] == left
        assert procs.running("/bin/sh -c echo") == []
        assert ([each["state"] for each in pool.nodes()], busy(pool)) == (["up", "up"], [])
        assert pool.audit() == []


@pytest.mark.parametrize("victim", ["controller", "agent", "both", "remote agent", "down"])
def test_housekeeping_survives_a_restart(service, victim):
    remote = victim == "remote agent"
    settings = f"-j0 {LISTEN}" if remote else f"-j1 --name here {HELD}"
    controller = service.up(settings)
    if remote:
        service.agent("here", f"-j1 {HELD}")
    service.ok(f"wait {service.submit('true')}")
    began("hk1")
    agent = service.node("here")["pid"]
    if victim == "down":
        cli.sexton("down --timeout 0")
    if victim in ("controller", "both"):
        kill(controller)
    if "agent" in victim or victim == "both":
        kill(agent)
    service.agent("here", f"-j1 {HELD}") if remote else service.up(settings)
    # A new agent runs it again from its start.
    procs.until(lambda: len(lines("kept")) >= (1 if victim == "controller" else 2))
    with sexton.connect() as pool:
        assert [each["pending"] for each in service.json("housekeeping list")] == [["here"]]
        assert (busy(pool), pool.audit()) == (["here"], [])
        let_go("hk1")
        all_is_free(pool)
    assert (service.job(1)["state"], releases(service, 1)) == ("done", [("here", True)])


@pytest.mark.parametrize(("kills", "state"), [(2, "up"), (9, "drained")])
def test_housekeeping_runs_anew_when_its_keeper_is_killed(service, kills, state):
    script = f"echo x >>runs; [ $(wc -l <runs) -gt {kills} ] || {{ kill -9 $PPID; sleep 600; }}"
    service.up(f"-j1 --name here {flag('housekeeping', script)}")
    job = service.submit("true")
    procs.until(lambda: releases(service, job) == [("here", True)])
    assert (len(lines("runs")), service.node("here")["state"]) == (3, state)
    assert procs.running("sleep 600") == []


def test_down_does_not_wait_for_the_housekeeping_of_an_agent_that_was_killed(service):
    service.up(f"-j1 --name here {HELD}")
    service.submit("true")
    began("hk1")
    kill(service.node("here")["pid"])
    procs.until(lambda: len(lines("kept")) == 2)
    assert b"node here still holds job 1" in cli.sexton("down --timeout 0").stderr
    assert procs.below() == []


@pytest.mark.parametrize("victim", ["agent", "keeper"])
@pytest.mark.parametrize("stage", ["prolog", "job"])
def test_housekeeping_follows_an_attempt_that_was_lost(service, stage, victim):
    prolog = flag("prolog", "exec sleep 600") if stage == "prolog" else ""
    service.up(f"-j1 --name here {prolog} {HELD}")
    job = service.submit("exec sleep 600")
    [pid] = cli.sleepers(1)
    kill(service.node("here")["pid"] if victim == "agent" else procs.parent(pid))
    began("hk1")
    assert not procs.alive(pid)
    reason = "prolog" if (stage, victim) == ("prolog", "keeper") else "lost"
    assert service.until(job, "failed")["reason"] == reason
    let_go("hk1")
    procs.until(lambda: releases(service, job) == [("here", True)])


def test_a_failure_while_the_controller_is_down_still_drains(service):
    script = flag("housekeeping", f"{gate('hk')}; echo disk full; false")
    controller = service.up(f"-j1 --name here {script}")
    service.submit("true")
    began("hk")
    os.kill(controller, signal.SIGKILL)
    let_go("hk")
    procs.until(lambda: not procs.running("-c touch hk.began"))
    service.up("")
    with sexton.connect() as pool:
        assert until_state(pool, "drained")["reason"].endswith("disk full")
        all_is_free(pool)
