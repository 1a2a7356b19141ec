"""A pilot that cannot work fails with the cause, and so does a run that has nothing else."""

import sys
from concurrent.futures.process import BrokenProcessPool

import clusters
import pytest
from support import cli

import sexton


def failure(flags, **given):
    done = cli.sexton(f"run {flags} -- true", **given)
    assert done.returncode == 1, done.stderr
    assert b"Traceback" not in done.stderr
    return done.stderr.decode()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--pilot-arg=--partition=nope", "invalid partition"),
        ("--pilot-arg=--no-such-flag", "unrecognized option"),
        ("--pilot-arg=--array=1-3", "cannot be submitted with --array"),
        ("--pilot-cpus 64", "never be granted"),
        ("--pilot-nodes 9", "never be granted"),
        ("--pilot-python /no/python", "/no/python"),
        ("--pilot-setup 'module load nothing'", "set-up line failed: module load nothing"),
    ],
)
def test_slurm(slurm, flags, words):
    assert words in failure(f"--pilot slurm {flags}")


@pytest.mark.parametrize(
    ("flags", "words"), [("slurm", "sbatch is not on PATH"), ("ssh --pilot-host a", "run ssh")]
)
def test_the_engines_program_is_missing(flags, words, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert words in failure(f"--pilot {flags}")


def test_an_unreachable_host(ssh):
    with clusters.closed_port() as port:
        flags = f"--pilot ssh --pilot-host 127.0.0.1 --pilot-arg=-p{port}"
        assert "Connection refused" in failure(flags)


def test_no_ray_cluster_at_the_address(ray):
    with clusters.closed_port() as port:
        words = failure(f"--pilot ray --pilot-address 127.0.0.1:{port}")
    assert f"no Ray cluster answered at 127.0.0.1:{port}" in words


def test_more_than_the_ray_cluster_has(ray, monkeypatch):
    monkeypatch.setenv("SEXTON_RAY_TIMEOUT", "1")
    assert "could hold 0" in failure(ray.run_flags(gpus=1))


def test_another_python_on_the_far_side(pool, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", (3, 99, 0))
        pilot = pool.add_pilot("local")
    assert pilot.wait(30) == "failed"
    assert "is Python {}.{}".format(*sys.version_info) in pilot.reason
    assert "with Python 3.99" in pilot.reason


def test_the_futures_of_a_pool_with_no_other_capacity_fail(pool):
    pool.add_pilot("local", setup="echo out of luck; exit 1")
    with pytest.raises(BrokenProcessPool, match="out of luck"):
        pool.submit(int).result(30)


def test_a_run_with_other_capacity_goes_on():
    done = cli.sexton("run -j1 --pilot local --pilot-setup false -- echo {} ::: a b")
    assert (done.returncode, done.stdout) == (0, b"a\nb\n")


def test_a_job_too_large_for_the_pilot_fails_the_run():
    assert "needs 4 CPUs" in failure("--pilot local --pilot-cpus 1 --cpus 4")


def test_a_run_fails_when_its_only_pilot_runs_out_of_time():
    line = "run --pilot local --pilot-cpus 1 --pilot-time 2s -- sleep {} ::: 600 600"
    done = cli.sexton(line)
    assert done.returncode == 1
    assert b"time limit" in done.stderr


def test_bad_options_are_refused_at_once(pool):
    for engine, options, words in [
        ("pbs", {}, "no engine 'pbs'"),
        (None, {}, "no engine"),
        ("local", {"node": 2}, "'node' is no option"),
        ("local", {"nodes": 0}, "nodes"),
        ("local", {"cpus": "many"}, "cpus"),
        ("local", {"time": 0}, "time"),
        ("local", {"memory": "lots"}, "memory"),
        ("local", {"max": 2}, "auto"),
        ("local", {"auto": True, "max": 0}, "max"),
        ("local", {"hosts": "a"}, "no hosts"),
        ("local", {"setup": ["a\0"]}, "set-up line"),
        ("local", {"args": 3}, "argument"),
        ("slurm", {"address": "a:1"}, "no address"),
        ("ssh", {}, "at least one host"),
        ("ssh", {"hosts": "-v"}, "no host name"),
        ("ssh", {"hosts": "a,b", "nodes": 3}, "2 hosts"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            pool.add_pilot(engine, **options)
    assert pool.pilots() == []
    pool.close()
    with pytest.raises(RuntimeError):
        pool.add_pilot("local")


def test_bad_commands_exit_with_2(service):
    assert cli.sexton("pilot list").returncode == 2
    service.up("-j0")
    for line, words in [
        ("pilot add pbs", b"no engine"),
        ("pilot add local --time soon", b"time"),
        ("pilot cancel", b"ids"),
        ("pilot kill 7", b"no pilot 7"),
        ("pilot logs x", b"id"),
        ("run --pilot-nodes 2 -- true", b"need --pilot"),
    ]:
        done = cli.sexton(line)
        assert (done.returncode, words in done.stderr) == (2, True), (line, done.stderr)


def test_a_pool_with_no_workers_and_no_pilot_does_not_hang():
    with sexton.Pool(0) as pool:
        job = pool.submit(int)
    assert isinstance(job.exception(0), BrokenProcessPool)
