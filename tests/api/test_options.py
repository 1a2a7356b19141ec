"""Every option of a pool and of a job, its bad values, and how many CPUs there are."""

import datetime
import os
import signal
import subprocess
import sys
import time

import pytest
from support import procs

import sexton
from sexton.contain import capacity
from sexton.model import units


def environments(view):
    """What a function sees, and what a command sees."""
    lines = os.fsdecode(view.command(["env", "-0"]).result().stdout).split("\0")[:-1]
    seen = view.submit(lambda: dict(os.environ)).result()
    return seen, dict(line.split("=", 1) for line in lines)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_workers", [-1, 1.5, "many", 10**9]),
        ("max_tasks_per_child", [0, -1, 1.5]),
        ("initializer", [3]),
    ],
)
def test_bad_arguments_of_a_pool(name, values):
    for value in values:
        with pytest.raises((TypeError, ValueError), match=name):
            sexton.Pool(**{name: value})


def test_bad_options_are_named(pool):
    times = [-1, "-5s", "soon", "", "5 parsecs", "1:99", float("nan"), float("inf"), True]
    bad = {
        "cpus": [0, -1, 3, "two", None, True, float("nan"), 10**400],
        "timeout": [0, "0s", "99999d", [], [2, 1], "1h,1h", "1,5h", [1, "x"], *times],
        "grace": [None, [1], *times],
        "retries": [-1, 1.5, "x", None, True],
        "env": ["A=1", 0, {"A": 1}, {"A=": "1"}, {"": "1"}, {"A": "\0"}, {1: "1"}],
        "cwd": [3, "a\0"],
        "timeuot": [1],
    }
    for name, values in bad.items():
        for value in values:
            with pytest.raises((TypeError, ValueError), match=name):
                pool.options(**{name: value})
                pytest.fail(f"{name}={value!r} was accepted")


def test_times_as_users_write_them():
    for value in (5400, "5400", "5400s", "90m", "1.5h", "1h30m", " 1H 30 min ", "1:30:00", "90:00"):
        assert units.seconds("timeout", value) == 5400
    assert units.seconds("timeout", datetime.timedelta(hours=1)) == 3600
    assert units.seconds("timeout", "250ms") == 0.25


def test_a_name_is_shown_on_one_line(pool):
    job = pool.options(name="my\njob\udcff").command("exit 1")
    assert r"my\njob\udcff" in str(job.exception()) and r"my\njob" in repr(job)


def test_env_adds_to_the_clients_and_views_stack(pool, monkeypatch):
    monkeypatch.setenv("OURS", "\udcff")
    view = pool.options(env={"A": "1", "B": "1"}).options(env={"B": "2"})
    for seen in environments(view):
        assert (seen["OURS"], seen["A"], seen["B"]) == ("\udcff", "1", "2")
    for seen in environments(pool):
        assert "A" not in seen


def test_cwd_holds_for_its_own_jobs_only(pool, tmp_path, monkeypatch):
    (inner := tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path)
    for view, expected in ((pool.options(cwd="inner"), inner), (pool, tmp_path)):
        assert view.submit(os.getcwd).result() == str(expected)
        assert view.command(["pwd", "-P"]).result().stdout == bytes(expected) + b"\n"


@pytest.mark.parametrize(("cpus", "at_once"), [(2, 1), (1, 2), (2 / 3, 3)])
def test_cpus_decide_how_many_run_at_once(pool, cpus, at_once):
    jobs = [pool.options(cpus=cpus).command(["sleep", "986"]) for _ in range(at_once + 1)]
    procs.until(lambda: all(job.running() for job in jobs[:-1]))
    assert jobs[-1].state == "queued"
    jobs[0].kill()
    procs.until(jobs[-1].running)


def test_timeout(pool):
    view = pool.options(timeout="50ms")
    for job in (view.submit(time.sleep, 985), view.command(["sleep", "985"])):
        assert isinstance(job.exception(), sexton.JobTimeout)
        assert (job.state, job.reason) == ("failed", "timeout")


def test_grace_lets_a_function_clean_up(pool, tmp_path):
    def work():
        try:
            (tmp_path / "began").touch()
            while True:
                time.sleep(0.01)
        except sexton.Cancelled:
            (tmp_path / "saved").touch()
            signal.pause()

    job = pool.options(grace="1h").submit(work)
    procs.until((tmp_path / "began").exists)
    job.cancel()
    procs.until((tmp_path / "saved").exists)
    job.kill()
    assert job.wait() == "cancelled"


def test_retries_end_at_success_or_at_their_number(pool, tmp_path):
    view = pool.options(retries=2, cwd=tmp_path)
    job = view.command("echo $SEXTON_ATTEMPT | tee -a log; exit 1")
    assert "3 attempts" in str(job.exception()) and job.exception().stdout == b"3\n"
    assert (tmp_path / "log").read_text() == "1\n2\n3\n"

    def flaky(fail):
        return fail(1) if os.environ["SEXTON_ATTEMPT"] == "1" else os.environ["SEXTON_ATTEMPT"]

    assert list(view.map(flaky, [len, os._exit])) == ["2", "2"]
    assert pool.submit(flaky, len).wait() == "failed"


def test_jobs_and_their_children_see_who_they_are(pool):
    text = "echo $SEXTON_JOB $SEXTON_ATTEMPT $SEXTON_CPUS $SEXTON_NODE"
    view = pool.options(cpus=1.5)
    for _ in range(3):
        for job in (view.command(text), view.submit(subprocess.run, text, shell=True, stdout=-1)):
            assert job.result().stdout.decode() == f"{job.id} 1 1.5 {os.uname().nodename}\n"


def test_thread_variables_match_the_grant_unless_set(pool, monkeypatch):
    def threads():
        import numpy  # noqa: F401
        import threadpoolctl

        return {each["num_threads"] for each in threadpoolctl.threadpool_info()}

    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    assert pool.submit(threads).result() == {1}
    for seen in environments(pool.options(cpus=2)):
        assert seen["OMP_NUM_THREADS"] == seen["OPENBLAS_NUM_THREADS"] == "2"
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    for seen in environments(pool):
        assert seen["OMP_NUM_THREADS"] == seen.get("OPENBLAS_NUM_THREADS", "7") == "7"


def test_capacity_follows_affinity():
    script = """if True:
        import os, sexton
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        sexton.Pool().options(cpus=2)
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "the largest node has 1\n" in done.stderr


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "200000 100000"}, 2),
        ("0::/outside", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 8),
        ("0::/", {"cpu.max": ""}, 8),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "400", "cpu/a/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "-1", "cpu/a/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_capacity_follows_the_cgroup(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert capacity.cpus(str(tmp_path)) == expected
