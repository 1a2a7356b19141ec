"""`sexton run`, without a terminal: signals to it, and to its controller."""

import os
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest
from support import procs
from support.cli import read_line, sleepers, started, wait_for_file
from support.runs import DAEMON, output


@pytest.fixture(autouse=True)
def _work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def controller(run):
    (pid,) = [pid for pid in procs.running("sexton.mains.early") if procs.parent(pid) == run.pid]
    return pid


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cancels_and_leaves_nothing(signum):
    script = "trap 'echo saved {}; exit' TERM; setsid sleep 600 & wait"
    with started("run -j2 -k --grace 10m --range 1-5 --shell", script) as run:
        sleepers(2)
        run.send_signal(signum)
        stdout, stderr = run.communicate(timeout=30)
    assert (run.returncode, procs.below()) == (128 + signum, [])
    assert stdout == b"saved 1\nsaved 2\n"
    assert stderr == b"sexton: 0 of 5 jobs done, 5 cancelled\n"


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGHUP])
def test_a_repeated_signal_does_not_cut_the_grace(signum):
    """`timeout` sends SIGTERM twice, and a closing terminal may bring two SIGHUPs."""
    script = f"trap 'echo asked; {wait_for_file('go')}; echo saved' TERM; sleep 600 & wait"
    with started("run --grace 10m --shell", script) as run:
        sleepers(1)
        run.send_signal(signum)
        assert read_line(run.stdout) == b"asked\n"
        run.send_signal(signum)
        status = Path(f"/proc/{run.pid}/status")
        procs.until(lambda: re.search(r"ShdPnd:\s*0+\n", status.read_text()))
        Path("go").touch()
        assert run.communicate(timeout=30)[0] == b"saved\n"


@pytest.mark.parametrize("values", ["1", "1 2"])
def test_sigterm_ends_a_run_whose_reader_has_stalled(values):
    reader, writer = os.pipe()
    with (
        open(reader),
        open(writer, "w"),
        started(f"run --grace 0 seq {{}} 200000 ::: {values}", stdout=writer, stderr=writer) as run,
    ):
        procs.until(lambda: not select.select([], [writer], [], 0)[1])
        run.terminate()
        assert (run.wait(10), procs.below()) == (128 + signal.SIGTERM, [])


def test_nohup_is_honoured():
    def ignore():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)

    with started("run --shell", f"echo up; {wait_for_file('go')}", preexec_fn=ignore) as run:
        read_line(run.stdout)
        run.send_signal(signal.SIGHUP)
        Path("go").touch()
        assert run.wait(30) == 0


def test_sigkill_leaves_nothing(temporary):
    with started("run -j2 --grace 0.1 --range 1-5 --shell", f"{DAEMON}; sleep 600; : {{}}") as run:
        sleepers(4)
        run.kill()
    procs.until(lambda: not procs.below())
    assert os.listdir(temporary) == []


@pytest.mark.parametrize("jobs", [1, 1000])
def test_a_killed_controller_ends_the_run_and_is_named_once(jobs):
    with started(f"run -j2 --range 1-{jobs} --shell", f"{DAEMON}; sleep 600; : {{}}") as run:
        sleepers(2 * min(jobs, 2))
        os.kill(controller(run), signal.SIGKILL)
        _, stderr = run.communicate(timeout=30)
    assert (run.returncode, procs.below()) == (1, [])
    assert stderr.endswith(b"sexton: the pool cannot go on: its controller ended, with SIGKILL\n")
    assert stderr.count(b"controller") == 1


def test_a_killed_controller_ends_a_run_that_waits_for_input():
    with started("run echo {}", stdin=subprocess.PIPE) as run:
        run.stdin.write(b"a\n")
        read_line(run.stdout)
        os.kill(controller(run), signal.SIGKILL)
        assert run.wait(10) == 1
        assert b"its controller ended, with SIGKILL" in run.stderr.read()


def test_jobs_inherit_no_ignored_or_blocked_signal():
    masks = output("grep -E 'Sig(Ign|Blk)' /proc/self/status").split()[1::2]
    assert [int(mask, 16) & 0x7FFFFFFF for mask in masks] == [0, 0]  # libc owns 32 and 33
