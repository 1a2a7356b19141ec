"""Silence: a node or a controller that is frozen or cut off, and one that is only busy."""

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

import pytest
from support import cli, procs
from support.holdings import began, flag, gate, let_go
from support.networks import needs_root, network  # noqa: F401
from support.remote_agents import LISTEN, end_of, kill

import sexton

LEASE_S = 3
LEASE = f"--lease {LEASE_S}"
# Only one process at a time can have the lock, and what inherits it dies with the attempt.
ALONE = "exec 9>lock; flock -n 9 || touch overlap"


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def types(service, job=""):
    return [event["type"] for event in service.events(job)]


def silence_and_return(service, silence, start_near):
    """The node `far` runs three jobs, falls silent past its lease, and returns."""
    again = service.submit(f"{ALONE}; [ $SEXTON_NODE = near ] || exec sleep 600", "--reentrant")
    late = service.submit(f"echo >>starts; {cli.wait_for_file('go')}; touch ended")
    kept = service.submit("echo >>starts; exec sleep 601")
    procs.until(lambda: Path("starts").exists())
    procs.until(lambda: Path("starts").read_text() == "\n\n")
    cli.sleepers(1)
    start_near()
    with silence:
        assert end_of(service, again) == ("done", None, 2)
        assert end_of(service, late) == end_of(service, kept) == ("failed", "lost", 1)
        assert service.node("far")["state"] == "lost"
        assert procs.running("sleep 601")
        Path("go").touch()
        procs.until(Path("ended").exists)
    procs.until(lambda: service.node("far")["state"] == "up")
    assert not procs.running("sleep 601")
    assert not Path("overlap").exists()
    assert Path("starts").read_text() == "\n\n"
    return again, late, kept


def check_story(service, again, late, kept):
    for job, attempts in ((again, 2), (late, 1), (kept, 1)):
        story = types(service, job)
        assert [story.count(each) for each in ("grant", "release", "late")] == [
            attempts,
            attempts,
            1,
        ]
    assert end_of(service, late) == ("failed", "lost", 1)
    assert service.node("far")["free"]["cpus"] == 3
    service.ok("audit")


def test_a_frozen_agent_returns_with_a_result(service, tmp_path):
    service.up(f"{LISTEN} {LEASE}")
    agent = service.agent("far", "-j3 --spool spool")
    jobs = silence_and_return(service, frozen(agent.pid), lambda: service.agent("near"))
    check_story(service, *jobs)
    agent.terminate()
    assert agent.wait(30) == 0
    assert not (tmp_path / "spool").exists()  # so all was acknowledged


@needs_root
@pytest.mark.parametrize("deaf", [(0, 1), (1,)], ids=["both ways", "one way"])
def test_a_node_that_was_cut_off_returns_with_a_result(service, network, deaf):  # noqa: F811
    @contextlib.contextmanager
    def cut_off():
        network.cut("far", deaf)
        yield
        network.mend("far")

    network.up(LEASE)
    network.agent("far", "-j3")
    check_story(service, *silence_and_return(service, cut_off(), lambda: network.agent("near")))


@needs_root
def test_a_cut_within_the_lease_costs_nothing_and_a_kill_crosses_it(service, network):  # noqa: F811
    network.up("")
    network.agent("far", "-j2")
    job = service.submit(f"{cli.wait_for_file('go')}; touch ended", "--reentrant")
    unstartable = service.submit("sleep 600")
    service.until(job, "running")
    cli.sleepers(1)
    network.cut("far")
    Path("go").touch()
    procs.until(Path("ended").exists)
    assert cli.sexton(f"kill --timeout 0.1 {unstartable}").returncode == 124
    network.mend("far")
    assert end_of(service, job) == ("done", None, 1)
    assert end_of(service, unstartable) == ("cancelled", "kill", 1)


def test_a_job_holds_the_gil_for_three_leases(service):
    def hold():
        with open("starts", "a") as starts:
            starts.write("x")
        return ctypes.PyDLL(None).sleep(3 * LEASE_S)  # PyDLL keeps the GIL

    service.up(f"{LISTEN} {LEASE}")
    service.agent("far")
    with sexton.connect() as pool:
        assert pool.options(reentrant=True).submit(hold).result(60) == 0
    assert Path("starts").read_text() == "x"
    assert "lost" not in types(service)


@pytest.mark.parametrize("fault", ["frozen", "killed"])
def test_a_controller_does_not_count_its_own_absence(service, fault):
    controller = service.up(f"{LISTEN} {LEASE}")
    service.agent("far", "-j2")
    once = service.submit(cli.wait_for_file("go"))
    again = service.submit("[ $SEXTON_ATTEMPT = 2 ] || sleep 600", "--reentrant")
    service.until(once, "running")
    [sleeper] = cli.sleepers(1)
    with frozen(controller) if fault == "frozen" else contextlib.nullcontext():
        if fault == "killed":
            kill(controller)
        # The agent cannot tell this from a cut, so it ends what might be rerun.
        procs.until(lambda: not procs.alive(sleeper))
        time.sleep(LEASE_S / 2)
    service.up("")
    assert end_of(service, again) == ("done", None, 2)
    Path("go").touch()
    assert end_of(service, once) == ("done", None, 1)
    assert "lost" not in types(service)


def test_a_prolog_that_outlasts_the_fence_loses_its_attempt(service):
    controller = service.up(f"{LISTEN} {LEASE}")
    prolog = flag("prolog", f"[ $SEXTON_JOB = 1 ] || {{ {gate('prolog')}; }}")
    service.agent("far", f"-j2 {prolog} {flag('housekeeping', 'touch cleaned$SEXTON_JOB')}")
    service.submit("[ $SEXTON_ATTEMPT = 2 ] || sleep 600", "--reentrant")
    cli.sleepers(1)
    job = service.submit("echo >>starts", "--reentrant")
    began("prolog")
    with frozen(controller):
        procs.until(Path("cleaned1").exists)  # the fence has passed
        let_go("prolog")
        procs.until(Path("cleaned2").exists)
        assert not Path("starts").exists()
    assert end_of(service, job) == ("done", None, 2)


def test_the_local_agent_has_no_lease(service):
    service.up("-j1 --name here --listen 127.0.0.1:0 --lease 0.5")
    job = service.submit(cli.wait_for_file("go"), "--reentrant")
    service.until(job, "running")
    with frozen(service.node("here")["pid"]):
        time.sleep(1.5)
    Path("go").touch()
    assert end_of(service, job) == ("done", None, 1)
