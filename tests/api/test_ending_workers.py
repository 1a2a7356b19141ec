"""`terminate_workers` and `kill_workers`, as Python 3.14 has them."""

import signal
import time
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool

import pytest
from support import procs

import sexton


@pytest.fixture(params=["private", "service"])
def one_cpu(request, service):
    if request.param == "service":
        service.up("-j1")
    pool = sexton.connect() if request.param == "service" else sexton.Pool(1)
    yield pool
    pool.close(timeout=0)


def stay(folder):
    signal.signal(signal.SIGTERM, lambda *_: (folder / "terminated").touch())
    (folder / "began").touch()
    while True:
        time.sleep(1)


@pytest.mark.parametrize("method", ["terminate_workers", "kill_workers"])
def test_what_runs_is_broken_and_what_waits_is_cancelled(one_cpu, method, tmp_path):
    finished = one_cpu.submit(abs, -1)
    running = one_cpu.options(grace=1).submit(stay, tmp_path)
    waiting = [one_cpu.submit((tmp_path / "never").touch) for _ in range(5)]
    procs.until((tmp_path / "began").exists)
    getattr(one_cpu, method)()
    with pytest.raises(RuntimeError, match="after shutdown"):
        one_cpu.submit(abs, 1)
    with pytest.raises(BrokenProcessPool, match=method):
        running.result()
    for job in waiting:
        with pytest.raises(CancelledError):
            job.result()
    assert (finished.result(), running.state) == (1, "cancelled")
    assert (tmp_path / "terminated").exists() == (method == "terminate_workers")
    one_cpu.shutdown()
    assert not (tmp_path / "never").exists()
    getattr(one_cpu, method)()


def test_terminate_does_not_wait_and_kill_may_follow(one_cpu, tmp_path):
    job = one_cpu.options(grace=600).submit(stay, tmp_path)
    procs.until((tmp_path / "began").exists)
    one_cpu.terminate_workers()
    procs.until((tmp_path / "terminated").exists)
    assert not job.done()
    one_cpu.kill_workers()
    assert isinstance(job.exception(), BrokenProcessPool)


def test_idle_workers_end_without_a_further_call(pool):
    pool.submit(abs, 1).result()
    pool.terminate_workers()
    procs.until(lambda: not procs.below())


def test_in_a_job_they_stop_only_its_children(pool):
    def parent():
        with sexton.current_pool() as own:
            child = own.submit(time.sleep, 600)
            own.kill_workers()
        return child.wait(), own.submit(abs, -2).result()

    assert pool.submit(parent).result() == ("cancelled", 2)
