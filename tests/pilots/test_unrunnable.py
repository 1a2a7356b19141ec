"""A private pool says so when none of its nodes and pilots can ever run a job."""

import warnings

import clusters
import pytest
from support import cli, procs


def test_a_warning_and_the_timeout_say_why_and_a_later_pilot_runs_the_job(pool):
    pool.add_pilot("local", cpus=1, gpus=0)
    busy = [pool.command(clusters.SLEEP) for _ in range(2)]
    clusters.await_sleepers(1)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        jobs = [pool.options(gpus=1).command("true") for _ in range(20)]
        procs.until(lambda: told)
        with pytest.raises(TimeoutError, match="needs 1 GPU, but no node or pilot has any"):
            jobs[-1].result(0.01)
        with pytest.raises(TimeoutError, match="held by job"):
            busy[1].result(0.01)
        pool.add_pilot("local", cpus=2, gpus=1)
        assert {job.wait(30) for job in jobs} == {"done"}
    assert [(each.category, "1 GPU" in str(each.message)) for each in told] == [
        (RuntimeWarning, True)
    ]


def test_an_automatic_request_and_a_filter_that_makes_errors(pool):
    pool.add_pilot("local", cpus=1, auto=True)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("error")
        pool.options(resources={"licence": 1}).command("true")
        assert "'licence'" in str(procs.until(lambda: told)[0].message)
    assert len(pool.pilots()) == 1
    assert pool.command("true").wait(30) == "done"


def test_a_pool_with_no_node_and_no_pilot(pool):
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        pool.command("true")
        assert "no pilot will bring one" in str(procs.until(lambda: told)[0].message)


def test_a_run_does_not_wait_in_slurms_queue_for_a_pilot_that_is_too_small(slurm):
    done = cli.sexton("run --pilot slurm --pilot-cpus 1 --pilot-arg=--hold --cpus 2 -- true")
    assert done.returncode == 1
    assert done.stderr.count(b"needs 2 CPUs, but no node or pilot has more than 1") == 1
