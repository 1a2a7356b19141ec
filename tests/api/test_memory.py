"""Memory limits, and what each attempt is measured to have used."""

import os
import subprocess
import sys
import time

import pytest
from support import cli, procs

import sexton

MIB = 1 << 20


def python(script):
    return [sys.executable, "-S", "-c", f"import os, subprocess, time\n{script}"]


def test_one_function_of_a_hundred_passes_its_limit_and_fails_alone(containment, pool):
    def work(n):
        if n == 37:
            time.sleep(600 + len(held := b"x" * (150 * MIB)) / len(held))
        return n

    jobs = [pool.options(memory="100M").submit(work, n) for n in range(100)]
    hog = jobs.pop(37)
    with pytest.raises(sexton.OutOfMemory, match=r"passed its memory limit, at 1\d\d(\.\d)? MiB"):
        hog.result(30)
    assert (hog.state, hog.reason) == ("failed", "memory")
    assert [job.result(30) for job in jobs] == [n for n in range(100) if n != 37]


def test_the_limit_is_on_the_whole_tree(containment, pool):
    script = "os.fork() or os.setsid(); os.fork(); held = b'x' * (40 << 20); time.sleep(600)"
    job = pool.options(memory="120M").command(python(script))
    assert (job.wait(30), job.reason) == ("failed", "memory")
    assert procs.running("os.fork()") == []


@pytest.mark.parametrize(
    "script",
    [
        "os.fork(); os.fork(); time.sleep(0.6)",
        # The child of a `vfork` waits here, before its `exec`, until the pipe is opened.
        "os.mkfifo('pipe'); subprocess.Popen('sleep 0.6; : >pipe', shell=True)\n"
        "opening = (os.POSIX_SPAWN_OPEN, 0, 'pipe', 0, 0)\n"
        "os.posix_spawnp('true', ['true'], {}, file_actions=[opening])",
    ],
    ids=["fork", "vfork"],
)
def test_memory_that_processes_share_counts_once(pool, script, tmp_path):
    limited = pool.options(memory="120M", cwd=tmp_path)
    assert limited.command(python(f"held = b'x' * (80 << 20)\n{script}")).wait(30) == "done"


@pytest.mark.parametrize("first_limit", ["1G", "120M"])
def test_a_function_is_not_blamed_for_what_an_earlier_one_kept(first_limit):
    def keep():
        sys.kept = b"x" * (75 * MIB)

    def use():
        held = b"x" * (60 * MIB)
        time.sleep(0.3)
        return len(held)

    with sexton.Pool(1) as pool:
        pool.options(memory=first_limit).submit(keep).result(30)
        limited = pool.options(memory="120M")
        assert limited.submit(use).result(30) == 60 * MIB
        assert len({limited.submit(os.getpid).result(30) for _ in range(3)}) == 1


def test_run_names_the_job_and_its_peak():
    script = "held = b'x' * ({} << 20); time.sleep(600 * ({} > 1))"
    done = cli.sexton("run --memory 50M --", *python(script), ":::", "1", "80", "1")
    assert done.returncode == 1
    assert b"2 of 3 jobs done" in done.stderr
    assert b"passed its memory limit, at " in done.stderr


def test_each_attempt_records_its_own_time_and_peak(service):
    script = "held = b'x' * (100 << 20)\nwhile time.process_time() < 0.3: pass"

    def compute():
        held, began = b"x" * (100 * MIB), time.process_time()
        while time.process_time() < began + 0.3:
            pass
        return len(held)

    service.up("-j1")
    with sexton.connect() as pool:
        heavy = [
            pool.command(python(script)),
            pool.submit(compute),
            pool.submit(subprocess.call, python(script)),
        ]
        light = [pool.submit(time.sleep, 0.3), pool.command("sleep 0.3")]
        failing = pool.options(retries=1).command("false")
    views = {view["id"]: view for view in service.json("list")}
    for view in (views[job.id] for job in heavy):
        assert view["wall_time"] >= 0.25 and view["cpu_time"] >= 0.29
        assert 100 * MIB <= view["peak_memory"] < 200 * MIB
    for view in (views[job.id] for job in light):
        assert view["wall_time"] >= 0.29 and view["cpu_time"] < 0.2
        assert 0 < view["peak_memory"] < 90 * MIB
    finishes = [each for each in service.events(failing.id) if each["type"] == "finish"]
    assert [each["wall_time"] > 0 and each["peak_memory"] > 0 for each in finishes] == [True] * 2
