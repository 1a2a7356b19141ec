"""joblib's keywords, and how long its workers last."""

import importlib
import os
import time
from concurrent.futures import ThreadPoolExecutor

import joblib
import pytest
from joblib import Parallel, delayed, parallel_config
from joblib.externals.loky.process_executor import TerminatedWorkerError
from support import procs

import sexton
import sexton.joblib


def meet(folder, n, count):
    (folder / str(n)).touch()
    procs.until(lambda: len(os.listdir(folder)) >= count, 60)
    return os.getpid()


def pids(parallel, folder, count=2):
    """Of so many workers at once."""
    folder.mkdir()
    return set(parallel(delayed(meet)(folder, n, count) for n in range(count)))


def append(word):
    os.environ["WORDS"] = os.environ.get("WORDS", "") + word


def test_workers_last_as_long_as_the_block(tmp_path):
    with parallel_config(backend="sexton") as config:
        first = pids(kept := Parallel(2), tmp_path / "a")
        with parallel_config(verbose=0):
            assert pids(Parallel(2), tmp_path / "b") == first
        assert pids(Parallel(2, backend="sexton"), tmp_path / "c") == first
        assert all(map(procs.alive, first))
        assert len(pids(Parallel(3), tmp_path / "d", 3)) == 3
    assert config and procs.below() == []
    assert kept([delayed(abs)(-1)]) == [1]
    assert procs.below() == []


def test_a_generator_may_outlive_its_block_and_its_neighbours():
    with parallel_config(backend="sexton", n_jobs=2):
        lazy = Parallel(return_as="generator", batch_size=1)(delayed(abs)(-n) for n in range(30))
        with pytest.raises(ValueError):
            Parallel()([delayed(int)("x")])
    assert list(lazy) == list(range(30))
    assert procs.below() == []


def test_idle_workers_end_at_their_timeout():
    with parallel_config(backend="sexton", n_jobs=2, idle_worker_timeout=0.05):
        for _ in range(2):
            assert Parallel()([delayed(abs)(-1)]) == [1]
            procs.until(lambda: not procs.below())


def test_an_initializer_follows_that_of_a_given_pool_and_leaves_its_jobs_alone():
    with sexton.Pool(2, initializer=append, initargs=["pool "]) as pool:
        with parallel_config(backend="sexton", pool=pool):
            for word in ("one", "two", "two"):
                parallel = Parallel(initializer=append, initargs=[word])
                assert set(parallel([delayed(os.getenv)("WORDS")] * 4)) == {f"pool {word}"}
        assert pool.submit(os.getenv, "WORDS").result() == "pool "


def test_a_failed_initializer_or_worker_spoils_no_later_call():
    with parallel_config(backend="sexton", n_jobs=2):
        with pytest.raises(RuntimeError, match="cannot go on"):
            Parallel(initializer=int, initargs=["x"])([delayed(int)()] * 20)
        with pytest.raises(TerminatedWorkerError) as caught:
            Parallel()([delayed(os._exit)(1)])
        assert isinstance(caught.value, sexton.JobCrashed)
        assert Parallel()([delayed(int)()]) == [0]


def test_a_pool_that_is_shut_down_under_joblib_is_an_error_and_no_hang(pool):
    def calls():
        for n in range(100):
            if n == 20:
                pool.shutdown(wait=False)
            yield delayed(abs)(n)

    with pytest.raises(RuntimeError, match="after shutdown"):
        Parallel(2, backend="sexton", pool=pool, batch_size=1)(calls())


def test_n_jobs_bounds_what_runs_on_a_larger_pool():
    def count_running():
        time.sleep(0.05)
        return sum(each["state"] == "busy" for each in sexton.current_pool().workers())

    with sexton.Pool(6) as pool, parallel_config(backend="sexton", pool=pool):
        assert max(Parallel(2, batch_size=1)([delayed(count_running)()] * 10)) <= 2


def test_all_cpus_means_those_that_come_later_too(tmp_path):
    def first_wait(n):
        if n < 4:  # those that joblib dispatches for two CPUs
            (tmp_path / "began").touch()
            return procs.until((tmp_path / "grown").exists)
        return meet(tmp_path / "met", n, 5)

    (tmp_path / "met").mkdir()
    with sexton.Pool(2) as pool, ThreadPoolExecutor(1) as threads:
        parallel = Parallel(-1, backend="sexton", pool=pool, batch_size=1)
        done = threads.submit(parallel, (delayed(first_wait)(n) for n in range(9)))
        procs.until((tmp_path / "began").exists)
        pool.resize(5)
        (tmp_path / "grown").touch()
        assert len(set(done.result()[4:])) == 5


def test_threads_of_a_given_pool_can_be_chosen(pool):
    with parallel_config(backend="sexton", pool=pool, inner_max_num_threads=3):
        assert Parallel()([delayed(os.getenv)("OMP_NUM_THREADS")]) == ["3"]


def test_a_keyed_view_gives_each_batch_its_own_result(tmp_path):
    with sexton.Pool(2, state=tmp_path / "state") as pool:
        for start in (0, 10):
            with (
                parallel_config(backend="sexton", pool=pool.options(key="k")),
                pytest.warns(RuntimeWarning, match="the key 'k' is not used"),
            ):
                found = Parallel()(delayed(abs)(-n) for n in range(start, start + 6))
            assert found == list(range(start, start + 6))


def test_inline_calls_run_here_after_the_initializer(monkeypatch):
    log = []
    with parallel_config(backend="sexton", pool=sexton.Pool(inline=True)):
        assert Parallel(2)([delayed(os.getpid)()]) == [os.getpid()]
    monkeypatch.setenv("SEXTON_INLINE", "1")
    with parallel_config(backend="sexton", initializer=log.append, initargs=["up"]):
        for word in "ab":
            Parallel(2)([delayed(log.append)(word)])
    assert log == ["up", "a", "b"]


@pytest.mark.parametrize("cpus", [1, 2])
def test_in_a_job_all_cpus_means_the_jobs_own(pool, cpus):
    def count():
        import dask

        importlib.import_module("sexton.joblib")
        found = {dask.config.get("num_workers"), int(os.environ["POLARS_MAX_THREADS"])}
        for backend in ("loky", "threading", "multiprocessing", "sexton"):
            with parallel_config(backend=backend):
                found.add(joblib.effective_n_jobs(-1))
        if hasattr(os, "process_cpu_count"):
            found.add(os.process_cpu_count())
        return found

    assert pool.options(cpus=cpus).submit(count).result() == {cpus}
