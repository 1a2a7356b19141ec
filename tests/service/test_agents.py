"""Remote agents come and go, are killed, and outlive their controller."""

import os
import signal
import subprocess
import sys

import pytest
from support import cli, procs
from support.networks import needs_root
from support.remote_agents import LISTEN, end_of, kill, patched

import sexton

# An interpreter of another minor version, with sexton installed.
OTHER_PYTHON = os.environ.get("OTHER_PYTHON")


def test_a_job_waits_for_an_agent_and_down_dismisses_it(service, tmp_path):
    service.up(LISTEN)
    job = service.submit("echo $SEXTON_NODE $PWD")
    assert "none has joined" in service.job(job)["why"]
    agent = service.agent("far", "-j3 --spool spool")
    service.ok(f"wait {job}")
    assert service.ok(f"logs {job}") == f"far {tmp_path}\n"
    node = service.node("far")
    assert (node["state"], node["total"]["cpus"], node["free"]["cpus"]) == ("up", 3, 3)
    service.ok("down")
    assert agent.wait(30) == 0
    assert not (tmp_path / "spool").exists()


def test_on_sigterm_it_cancels_reports_and_leaves(service, tmp_path):
    service.up(LISTEN)
    agent = service.agent("one", "-j2")
    once = service.submit("trap 'echo bye; exit' TERM; setsid sleep 600 & wait")
    again = service.submit("[ $SEXTON_NODE = two ] || sleep 600", "--reentrant")
    queued = service.submit("true")
    cli.sleepers(2)
    agent.terminate()
    assert agent.wait(30) == 0
    assert procs.running("sleep 600") == []
    assert end_of(service, once) == ("cancelled", "cancel", 1)
    assert service.ok(f"logs {once}") == "bye\n"
    assert service.node("one")["state"] == "left"
    service.agent("two")
    assert end_of(service, again) == ("done", None, 2)
    assert end_of(service, queued) == ("done", None, 1)
    service.agent("one")
    assert end_of(service, service.submit("true", "--node one")) == ("done", None, 1)


def test_a_second_ctrl_c_kills(service):
    service.up(LISTEN)
    agent = service.agent("far")
    job = service.submit("trap '' TERM; sleep 600", "--grace 1h")
    cli.sleepers(1)
    agent.send_signal(signal.SIGINT)
    service.until(job, "stopping")
    agent.send_signal(signal.SIGINT)
    assert agent.wait(30) == 0
    assert service.job(job)["state"] == "cancelled"


@pytest.mark.parametrize("spool", ["first", "second"])
def test_killed_and_started_again(service, spool):
    service.up(LISTEN)
    agent = service.agent("far", "-j2 --spool first")
    once = service.submit("echo begun; setsid sleep 600 & wait")
    again = service.submit("[ $SEXTON_ATTEMPT = 2 ] || sleep 600", "--reentrant")
    cli.sleepers(2)
    procs.until(lambda: service.ok(f"logs {once}"))
    kill(agent.pid)
    procs.until(lambda: not procs.running("sleep 600"))
    service.agent("far", f"-j2 --spool {spool}")
    assert end_of(service, once) == ("failed", "lost", 1)
    assert service.ok(f"logs {once}") == ("begun\n" if spool == "first" else "")
    assert end_of(service, again) == ("done", None, 2)
    service.ok("audit")


def test_the_next_agent_sweeps_when_the_keepers_were_killed_too(service):
    service.up(LISTEN)
    agent = service.agent("far")
    job = service.submit("setsid sleep 600 & wait")
    [sleeper] = cli.sleepers(1)
    ours = [agent.pid, *set(procs.below(agent.pid)) - {sleeper}]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in ours:
            os.kill(pid, signum)
    agent.wait()
    assert procs.alive(sleeper)
    service.agent("far")
    assert end_of(service, job) == ("failed", "lost", 1)
    assert not procs.alive(sleeper)


@pytest.mark.parametrize("agent_too", [False, True])
def test_a_result_waits_in_the_spool_for_the_next_controller(service, tmp_path, agent_too):
    controller = service.up(LISTEN)
    agent = service.agent("far", "--spool spool")
    job = service.submit(f"echo >>starts; {cli.wait_for_file('go')}; seq 100000; echo spooled >&2")
    service.until(job, "running")
    log = tmp_path / "spool/log"
    kill(controller)
    (tmp_path / "go").touch()
    procs.until(lambda: b".stdout" in log.read_bytes())
    if agent_too:
        kill(agent.pid)
        service.agent("far", "--spool spool", wait=False)
    service.up("")
    assert end_of(service, job) == ("done", None, 1)
    assert service.ok(f"logs {job}").split()[:100000] == [str(n + 1) for n in range(100000)]
    assert (tmp_path / "starts").read_text() == "\n"
    procs.until(lambda: not os.listdir(tmp_path / "spool/blobs"))


def test_it_follows_the_access_file_to_a_new_port(service):
    service.up(LISTEN)
    service.ok("down")
    agent = service.agent("far", wait=False, stderr=subprocess.PIPE, bufsize=0)
    assert b"cannot reach 127.0.0.1" in cli.read_line(agent.stderr)
    service.up(LISTEN)
    assert end_of(service, service.submit("true")) == ("done", None, 1)


@pytest.mark.parametrize(("flags", "words"), [("", "is in use"), ("--spool other", "belongs to")])
def test_a_name_is_not_taken_from_a_live_agent(service, flags, words):
    service.up(LISTEN)
    first = service.agent("far")
    job = service.submit("sleep 600")
    [sleeper] = cli.sleepers(1)
    done = cli.sexton(f"agent --name far {flags} --access state/access.json")
    assert done.returncode == 2
    assert words in done.stderr.decode()
    assert f"pid {first.pid}" in done.stderr.decode()
    assert (service.node("far")["pid"], service.job(job)["state"]) == (first.pid, "running")
    assert procs.alive(sleeper)


def test_nor_by_another_machine_with_the_same_host_name(service):
    service.up(LISTEN)
    first = service.agent("far")
    prefix = patched("host, _, pids = rundir.machine(); rundir.machine = lambda: [host, 'x', pids]")
    pipe = {"stderr": subprocess.PIPE, "bufsize": 0}
    second = service.agent("far", "--spool other", prefix=prefix, wait=False, **pipe)
    assert f"belongs to the agent with pid {first.pid}" in cli.read_line(second.stderr).decode()
    first.terminate()
    procs.until(lambda: service.node("far")["pid"] == second.pid)


@needs_root
def test_it_needs_no_root(service, tmp_path, temporary):
    service.up(LISTEN)
    home = f"{temporary}/nobody"
    os.mkdir(home)
    os.chown(home, 65534, 65534)
    prefix = ["setpriv", "--reuid", "65534", "--regid", "65534", "--clear-groups"]
    prefix += ["--inh-caps", "+dac_read_search", "--ambient-caps", "+dac_read_search"]
    agent = service.agent("far", f"--spool {home}", prefix=prefix)
    job = service.submit("id -u")
    service.ok(f"wait {job}")
    assert service.ok(f"logs {job}") == "65534\n"
    agent.terminate()
    assert agent.wait(30) == 0


def test_a_function_waits_for_its_own_python_version(service):
    service.up(LISTEN)
    if OTHER_PYTHON:
        prefix = ["sh", "-c", 'shift; exec "$0" "$@"', OTHER_PYTHON]
    else:
        prefix = patched("agent.sys = type('sys', (), {'version_info': (3, 99)})")
    service.agent("other", prefix=prefix)
    ours, theirs = "{}.{}".format(*sys.version_info), service.node("other")["python"]
    assert ours != theirs
    with sexton.connect() as pool:
        job = pool.submit(lambda: os.environ["SEXTON_NODE"])
        assert pool.command("echo $SEXTON_NODE").result(30).stdout == b"other\n"
        why = service.job(job.id)["why"]
        assert f"Python {ours}" in why
        assert f"Python {theirs}" in why
        service.agent("same")
        assert job.result(30) == "same"
