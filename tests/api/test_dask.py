"""Dask's scheduler on a pool."""

import os
from concurrent.futures import ThreadPoolExecutor

import dask
import pytest
from support import procs

import sexton


def meeting(folder, count):
    """Tasks that end only if all of them run at once."""

    def meet(n):
        (folder / str(n)).touch()
        procs.until(lambda: len(os.listdir(folder)) == count, 60)
        return n

    return [dask.delayed(meet)(n) for n in range(count)]


def test_dask_computes_on_a_pool(pool):
    parts = [dask.delayed(lambda n: n * ("SEXTON_JOB" in os.environ))(n) for n in range(10)]
    assert dask.compute(dask.delayed(sum)(parts), scheduler=pool) == (45,)


def test_a_pool_of_pilots_is_used_before_they_have_joined(tmp_path):
    with sexton.Pool(0) as pool:
        pool.add_pilot("local", cpus=3)
        assert dask.compute(*meeting(tmp_path, 3), scheduler=pool) == (0, 1, 2)


@pytest.mark.parametrize("grow", ["pilot", "resize"])
def test_cpus_that_come_while_tasks_run_are_used(tmp_path, grow):
    with sexton.Pool(1) as pool, ThreadPoolExecutor(1) as threads:
        computed = threads.submit(dask.compute, *meeting(tmp_path, 3), scheduler=pool)
        procs.until(lambda: os.listdir(tmp_path))
        assert len(pool.jobs()) == 1
        pool.add_pilot("local", cpus=2) if grow == "pilot" else pool.resize(3)
        assert computed.result() == (0, 1, 2)


def test_waiting_tasks_bring_automatic_pilots(tmp_path):
    with sexton.Pool(0) as pool:
        pool.add_pilot("local", cpus=1, auto=True, max=2)
        assert dask.compute(*meeting(tmp_path, 2), scheduler=pool) == (0, 1)


def test_the_size_counts_jobs_of_the_view(pool):
    assert [pool.options(cpus=cpus)._max_workers for cpus in (0.5, 1, 2)] == [4, 2, 1]


def test_a_keyed_view_gives_each_task_its_own_result(tmp_path):
    with sexton.Pool(2, state=tmp_path / "state") as pool:
        for start in (0, 10):
            tasks = [dask.delayed(abs)(-n) for n in range(start, start + 4)]
            with pytest.warns(RuntimeWarning, match="the key 'k' is not used"):
                found = dask.compute(*tasks, scheduler=pool.options(key="k"))
            assert found == tuple(range(start, start + 4))


def test_an_inline_pool_computes_here():
    with sexton.Pool(inline=True) as pool:
        assert dask.delayed(os.getpid)().compute(scheduler=pool) == os.getpid()
