"""The commands that submit, show and act on a service's jobs."""

import contextlib
import json
import os
import signal
from pathlib import Path

import pytest
from support import cli, procs, state_dirs

from sexton.client.blocking import BlockingClient
from sexton.protocol.client import ReadOutput
from sexton.store.state_dir import StateDirectory

FIELDS = {"id", "name", "state", "reason", "exit_code", "signal", "attempts", "node", "leftovers"}


@pytest.fixture
def up(service):
    service.up()
    return service


def test_jobs_are_listed_and_shown_as_they_ended(up):
    scripts = ["setsid sleep 600 &", "exit 3", "kill -SEGV $$"]
    assert up.ok("submit -- sh -c {} :::", *scripts).split() == ["1", "2", "3"]
    done = cli.sexton("wait --all")
    assert (done.returncode, done.stdout) == (1, b"")
    assert b"job 2" in done.stderr
    assert b"SIGSEGV" in done.stderr
    jobs = up.json("list")
    assert all(job.keys() >= FIELDS for job in jobs)
    assert [[job[name] for name in sorted(FIELDS - {"name"})] for job in jobs] == [
        [1, 0, 1, 1, "here", None, None, "done"],
        [1, 3, 2, 0, "here", "exit", None, "failed"],
        [1, None, 3, 0, "here", "signal", signal.SIGSEGV, "failed"],
    ]
    assert up.json("wait 1") == jobs[:1]
    assert up.json("list --failed") == up.json("list 2-9") == jobs[1:]
    assert up.json("list --only running") == []
    assert up.job(2).items() >= jobs[1].items()
    assert "failed (exit 3)" in up.ok("list").splitlines()[2]
    assert "failed (SIGSEGV)" in up.ok("show 3")
    assert "1 done, 2 failed" in up.ok("status")
    counts = up.json("status")["jobs"]
    assert (counts["done"], counts["failed"], counts["queued"], len(counts)) == (1, 2, 0, 8)


def test_a_job_runs_in_its_submitters_directory_and_environment(service, tmp_path):
    service.ok("up -j1", env=os.environ | {"OF_UP": "leaked"})
    (there := tmp_path / os.fsdecode(b"odd \xff")).mkdir()
    script = 'pwd; echo "$MINE ${OF_UP-unset} $SEXTON_JOB"; printf "\\377" >&2'
    given = {"cwd": there, "env": os.environ | {"MINE": "mine"}}
    assert json.loads(service.ok("submit --json -- sh -c", script, **given)) == [1]
    done = cli.sexton("logs -f 1")
    assert (done.stdout, done.stderr) == (os.fsencode(there) + b"\nmine unset 1\n", b"\xff")
    assert service.json("logs 1")["stderr"] == "\ufffd"
    assert service.job(1)["cwd"].endswith("odd \\xff")


def test_commands_on_no_jobs_succeed(up):
    assert up.ok("list") == ""
    for command in ("wait", "cancel", "kill", "retry", "signal -s USR1"):
        assert up.json(f"{command} --all") == []
    assert up.json("forget --all") == {"forgotten": 0, "kept": 0}


def test_show_says_why_a_job_waits(up):
    up.submit("exec sleep 600", "--cpus 2")
    up.until(1, "running")
    up.submit("true")
    up.submit("true", "--after 1")
    assert b"will wait" in cli.sexton("submit --cpus 8 -- true").stderr
    assert up.job(2)["why"] == "waits for 1 CPU, held by job 1"
    assert up.job(3)["why"] == "waits for job 1"
    assert "it needs 8 CPUs, but the largest node has 2" in up.ok("show 4")


def test_events_tell_every_signal(up):
    traps = "trap 'echo usr1 >>got' USR1; trap '' TERM"
    up.submit(f"{traps}; touch ready; {cli.wait_for_file('never')}", "--grace 0.1")
    procs.until(Path("ready").exists)
    with cli.started("events -f --json 1") as follower:
        assert up.json("signal -s USR1 1") == [1]
        procs.until(lambda: state_dirs.lines("got"))
        assert [(job["state"], job["reason"]) for job in up.json("cancel 1")] == [
            ("cancelled", "cancel")
        ]
        followed = list(map(json.loads, follower.communicate(timeout=30)[0].splitlines()))
        assert follower.returncode == 0
    events = up.events(1)
    assert followed == events
    assert [each["seq"] for each in events] == sorted({each["seq"] for each in events})
    types = [each["type"] for each in events]
    main = ["submit", "grant", "start", "finish", "release"]
    assert [each for each in types if each in main] == main
    assert events[types.index("release")]["final"] is True
    sent = [each["signal"] for each in events if each["type"] == "signal"]
    assert sent == [signal.SIGUSR1, signal.SIGTERM, signal.SIGCONT, signal.SIGKILL]
    text = up.ok("events 1")
    assert all(name in text for name in ("SIGUSR1", "SIGTERM", "SIGKILL"))
    late = cli.sexton("signal -s USR1 1")
    assert (late.returncode, b"not running" in late.stderr) == (1, True)


def test_waiting_ends_at_its_timeout_and_kill_cuts_a_cancel_short(up):
    up.submit(state_dirs.STUBBORN, "--grace 1h")
    pids = cli.sleepers(2)
    assert cli.sexton("wait 1 --timeout 0.1").returncode == 124
    assert cli.sexton("cancel 1 --timeout 0.1").returncode == 124
    up.until(1, "stopping")
    assert [job["id"] for job in up.json("kill --all")] == [1]
    assert not any(map(procs.alive, pids))
    assert up.job(1)["reason"] == "cancel"
    assert up.ok("kill 1") == ""
    assert cli.sexton("wait 1").returncode == 1


def test_output_that_a_frozen_agent_gives_too_late_is_not_shown_as_another_jobs(up):
    def read(job):
        return remote.ask(ReadOutput(job, "stdout", 0, 1))["data"]

    first, second = (up.submit(f"echo {word}; exec sleep 600") for word in ("first", "second"))
    agent = up.node("here")["pid"]
    with contextlib.closing(BlockingClient(StateDirectory(None))) as remote:
        procs.until(lambda: read(first) and read(second))
        os.kill(agent, signal.SIGSTOP)
        assert read(first) == b""
        os.kill(agent, signal.SIGCONT)
        assert {read(second) for _ in range(200)} == {b"second\n"}


def test_logs_follow_a_job_across_a_dead_controller(up):
    up.submit(f"echo one; {cli.wait_for_file('go')}; head -c 3000000 /dev/zero; echo two >&2")
    with cli.started("logs -f 1") as follower, cli.started("logs -f 1") as interrupted:
        assert cli.read_line(follower.stdout) == cli.read_line(interrupted.stdout) == b"one\n"
        assert up.ok("logs 1") == "one\n"
        interrupted.send_signal(signal.SIGINT)
        assert interrupted.wait(30) == 130
        state_dirs.kill(state_dirs.controller(up.state))
        Path("go").touch()
        up.up()
        assert follower.communicate(timeout=30) == (bytes(3_000_000), b"two\n")
        assert follower.returncode == 0
    with cli.started("logs 1") as reader:
        reader.stdout.close()
        assert (reader.wait(30), reader.stderr.read()) == (128 + signal.SIGPIPE, b"")


def test_retry_makes_new_jobs_and_keeps_their_order(up):
    up.submit("test -e mended && echo first >>order")
    up.submit("echo second >>order", "--after 1")
    up.submit("true")
    assert cli.sexton("wait --all").returncode == 1
    Path("mended").touch()
    assert up.ok("retry --failed").split() == ["4", "5"]
    up.ok("wait 4-5")
    assert state_dirs.lines("order") == ["first", "second"]
    assert (up.job(1)["state"], up.job(1)["retried_as"]) == ("failed", 4)
    assert up.json("retry --all") == []
    assert up.json("retry 3") == [6]


def test_a_retry_does_not_run_ahead_of_a_dependency_that_failed_and_was_forgotten(up):
    up.submit("false")
    up.submit("touch ran", "--after 1")
    assert cli.sexton("wait --all").returncode == 1
    up.ok("forget 1")
    assert "job 1" in state_dirs.refused("retry 2")
    assert [job["id"] for job in up.json("list")] == [2]


def test_forget_gives_the_space_back_and_spares_live_jobs(up):
    up.submit("head -c 100000 /dev/zero; exec sleep 600")
    cli.sleepers(1)
    before = state_dirs.size(up.state)
    up.ok("submit --range 1-200 -- head -c 15{} /dev/zero")
    up.submit("head -c 9000000 /dev/zero")
    up.ok("wait 2-202")
    assert state_dirs.size(up.state) > before + 9_000_000
    assert "is running" in state_dirs.refused("forget 1")
    assert up.json("forget --all") == {"forgotten": 201, "kept": 1}
    procs.until(lambda: state_dirs.size(up.state) < before + 300_000)
    assert "forgotten" in state_dirs.refused("show 2")
    assert {each.get("job") for each in up.events()} <= {None, 1}
    assert len(up.ok("logs 1")) == 100_000
    assert up.submit("true") == 203


def test_a_key_finds_the_job_that_is_live_or_done(up):
    assert up.submit(cli.wait_for_file("go"), "--key a") == up.submit("false", "--key a") == 1
    Path("go").touch()
    assert up.submit("false", "--key b") == 2
    assert cli.sexton("wait --all").returncode == 1
    assert (up.submit("true", "--key a"), up.submit("true", "--key b")) == (1, 3)


def test_bad_input_gets_one_line(up):
    for line, words in {
        "show 7": "there is no job 7",
        "show 0": "there is no job 0",
        "logs 7": "there is no job 7",
        "events 7": "there is no job 7",
        "wait 7": "there is no job 7",
        "kill 7-9": "there is no job from 7 to 9",
        "retry 7": "there is no job 7",
        "show 1-2": "several",
        "cancel": "name the jobs",
        "cancel 1 --all": "not both",
        "forget 9-3": "backwards",
        "show 99999999999999999999": "no job id",
        "wait --all --timeout soon": "--timeout",
        "signal -s NOPE --all": "NOPE",
        "list --only gone": "no state",
        "submit -- no-such-program": "not on PATH",
        "submit --after 7 -- true": "no such job",
    }.items():
        assert words in state_dirs.refused(line), line
    assert up.json("list") == []


def test_without_a_service_commands_say_so_and_make_nothing(service):
    for line in ("status", "submit -- true", "wait --all", "down"):
        assert "sexton up" in state_dirs.refused(line)
    assert not service.state.exists()
