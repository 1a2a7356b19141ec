"""`run --state` and `key=` run only what is not done."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, procs, state_dirs

import sexton

JOB = "echo {} >>starts; test {} -le 3 -o -e go || exec sleep 600; echo {}"
SCRIPT = f"""
import sexton
with sexton.Pool(2, state="state") as pool:
    jobs = [pool.options(key=str(n)).command({JOB!r}.replace("{{}}", str(n))) for n in range(1, 9)]
    print(b"".join(job.result().stdout for job in jobs).decode(), end="")
"""
CLIENTS = {
    "run": cli.words("run -j2 -k --state state --range 1-8 --shell --", JOB),
    "pool": [sys.executable, "-c", SCRIPT],
}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("end", ["Ctrl-C", "SIGKILL", "SIGKILL to all"])
def test_only_what_is_not_done_runs_again(service, client, end):
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(CLIENTS[client], preexec_fn=cli.reset_signals, **quiet) as first:
        remnants = cli.sleepers(2)
        procs.until(lambda: service.json("status")["jobs"]["done"] == 3)
        if end == "Ctrl-C":
            first.send_signal(signal.SIGINT)
        else:
            state_dirs.kill(*{first.pid, *(state_dirs.ours() if "all" in end else [])})
    expected = sorted(state_dirs.lines("starts") + list("45678"))
    Path("go").touch()
    for _ in range(2):
        assert (
            subprocess.check_output(CLIENTS[client], timeout=40).split()
            == b"1 2 3 4 5 6 7 8".split()
        )
        assert sorted(state_dirs.lines("starts")) == expected
    assert not any(map(procs.alive, remnants))


def test_failed_and_new_inputs_run_and_repeats_count(service):
    line = "run -j1 --state state --shell -- 'echo {} >>starts; test {} != bad' :::"
    assert cli.sexton(line, "a", "bad", "a").returncode == 1
    again = cli.sexton(line, "a", "bad", "a", "new")
    assert (again.returncode, b"2 of 4 jobs had been done" in again.stderr) == (1, True)
    assert state_dirs.lines("starts") == ["a", "bad", "a", "bad", "new"]


def test_a_single_command_streams_and_is_replayed(service):
    line = f"run --state state --shell -- 'echo x >>starts; echo early; {cli.wait_for_file('go')}'"
    with cli.started(line) as run:
        assert cli.read_line(run.stdout) == b"early\n"
        Path("go").touch()
        assert run.wait(30) == 0
    assert (service.ok(line), state_dirs.lines("starts")) == ("early\n", ["x"])


def test_a_run_rides_out_its_controller(service):
    job = f"echo {{}} >>starts; {cli.wait_for_file('go')}; echo {{}}"
    with cli.started("run -j2 -k --state state --range 1-5 --shell --", job) as run:
        procs.until(lambda: len(state_dirs.lines("starts")) == 2)
        state_dirs.kill(state_dirs.controller(service.state))
        Path("go").touch()
        assert (run.communicate(timeout=30), run.returncode) == ((b"1\n2\n3\n4\n5\n", b""), 0)
    assert sorted(state_dirs.lines("starts")) == list("12345")


def test_keys_of_functions_and_maps(service):
    for count in (3, 5):
        with sexton.Pool(2, state="state") as pool:
            keyed = pool.options(key="big")
            twins = [keyed.submit(os.urandom, 1 << 20) for _ in range(2)]
            assert twins[0].result() == twins[1].result() == pool.job(1).result()
            values = pool.options(key="map").map(state_dirs.note, ["starts"] * count, range(count))
            assert list(values) == list(range(count))
    assert sorted(state_dirs.lines("starts")) == list("01234")


def test_a_key_needs_a_state_directory(pool):
    with pytest.raises(ValueError, match="state"):
        pool.options(key="a")
    assert "--state" in state_dirs.refused("run --key a -- true")


def test_a_directory_in_use_is_refused(service):
    with sexton.Pool(1, state="state") as pool:
        with pytest.raises(RuntimeError, match=f"in use by the pool of pid {os.getpid()}"):
            sexton.Pool(1, state="state")
        for line in ("up", "down"):
            assert "in use" in state_dirs.refused(line)
        assert "private pool" in state_dirs.refused("submit -- true")
        assert pool.submit(abs, -1).result() == 1


def test_a_run_keeps_a_users_drain_whatever_its_reason_says(service):
    reason = "for job 7, which needs the machine tomorrow"
    with sexton.Pool(1, state="state") as pool:
        pool.drain(pool.nodes()[0]["name"], reason)
    done = cli.sexton("run --state state -- touch ran")
    assert (done.returncode, Path("ran").exists()) == (1, False)
    assert reason in done.stderr.decode()
    with sexton.Pool(1, state="state") as pool:
        assert [(node["state"], node["reason"]) for node in pool.nodes()] == [("drained", reason)]


def test_a_private_pool_leaves_a_services_queue_alone(service):
    service.up("-j0")
    service.submit("true")
    service.ok("down")
    assert "sexton up" in state_dirs.refused("run --state state -- true")
    service.up()
    service.ok("wait 1")
