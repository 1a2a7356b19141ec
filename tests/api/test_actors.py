"""Actors: order, handles in other jobs, their ends, and their calls' cancels."""

import asyncio
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from support import cli, procs, scripts, state_dirs
from support.holdings import LISTEN, join
from support.state_dirs import lines

import sexton


class Log:
    def __init__(self, *first):
        self.items = list(first)

    def add(self, item):
        self.items.append(item)
        return len(self.items)

    def run(self, function, *args):
        return function(*args)

    def close(self):
        return self.items

    async def loop(self):
        await asyncio.sleep(0)
        return id(asyncio.get_running_loop())


def hold(path="go"):
    Path("holding").touch()
    while not os.path.exists(path):
        time.sleep(0.01)


def holding(log, function=hold):
    Path("holding").unlink(missing_ok=True)
    job = log.run(function)
    procs.until(Path("holding").exists)
    return job


@pytest.mark.parametrize("inline", [False, True])
def test_calls_are_jobs_in_order(inline):
    with sexton.Pool(2, inline=inline) as pool:
        with pool.actor(Log, pool.submit(abs, -1)) as log:
            log.add(pool.submit(lambda: time.sleep(0.1) or 2))
            jobs = [log.add(n) for n in range(3, 1000)]
            assert isinstance(log.run(int, "x").exception(), ValueError)
            assert log.loop().result() == log.loop().result()
            items = log.close()
            with pytest.raises(AttributeError, match="Log has no method 'ad'"):
                log.ad(1)
        assert items.done() and items.result() == list(range(1, 1000)) and jobs[-1].result() == 999
        assert log.job.state == "done"
        with pytest.raises(sexton.JobError, match="has ended"):
            log.add(0).result()

        broken = pool.actor(lambda: 1 / 0)
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                broken.add(1).result()
        assert pool.submit(asyncio.sleep, 0, "awaited").result() == "awaited"
        assert list(pool.map(asyncio.sleep, [0, 0], "ab", chunksize=2)) == ["a", "b"]


def test_its_processes_and_settings_last_as_long_as_it_does(containment, here):
    with sexton.Pool(1) as pool:
        log = pool.options(grace=0.1).actor(Log)
        log.run(os.system, "(trap '' TERM; setsid sleep 600 &)")
        log.run(os.chdir, "/")
        assert log.run(os.getcwd).result() == "/" and cli.sleepers(1)
        assert pool.audit() == []
        last = [log.run(time.sleep, 0.05) for _ in range(3)][-1]
    assert (last.state, log.job.state, procs.running("sleep 600")) == ("done", "done", [])


def test_a_handle_goes_to_other_jobs_and_actors(pool):
    def caller(log, name):
        for number in range(50):
            log.add((name, number))  # and it does not wait for them
        return log

    log = pool.options(cpus=0.5).actor(Log)
    other = pool.options(cpus=0.5).actor(Log)
    callers = [pool.submit(caller, log, "a"), other.run(caller, log, "b")]
    assert [job.result() for job in callers] == [log, log]
    items = log.close().result()
    for name in "ab":
        assert [number for who, number in items if who == name] == list(range(50))
    assert list(pool.map(lambda add: add(0).result(), [log.add])) == [101]
    with sexton.Pool(1) as elsewhere, pytest.raises(ValueError, match="of another pool"):
        elsewhere.submit(caller, log, "c")


def test_in_a_job_and_with_jobs_of_its_own(here):
    def child():
        return sexton.current_pool().submit(abs, -1).result()

    def parent():
        with sexton.current_pool().actor(Log) as log:
            return log.run(child).result()

    with sexton.Pool(1) as pool:
        assert pool.submit(parent).result(30) == 1


@pytest.mark.parametrize("how", ["crash", "cancel", "timeout", "memory"])
def test_when_it_dies_every_pending_call_fails(here, pool, how):
    limits = {"timeout": {"timeout": 1.5}, "memory": {"memory": "100M"}}.get(how, {})
    log = pool.options(**limits).actor(Log)
    pid = log.run(os.getpid).result()
    if how == "memory":
        log.run(exec, "import sys; sys.kept = b'x' * (200 << 20)")
    jobs = [log.run(hold), *(log.add(n) for n in range(300))]
    if how in ("crash", "cancel"):
        procs.until(Path("holding").exists)
        os.kill(pid, signal.SIGKILL) if how == "crash" else log.job.cancel()
    assert all(isinstance(job.exception(30), sexton.JobError) for job in jobs)
    log.job.wait(30)
    assert log.job.reason == {"crash": "signal"}.get(how, how)
    assert "its actor, job 1 (Log), is" in str(jobs[-1].exception())
    assert not procs.alive(pid) and pool.audit() == []


@pytest.mark.parametrize("reentrant", [False, True])
def test_with_retries_it_is_made_anew_and_a_call_runs_twice_only_if_it_may(here, pool, reentrant):
    def die_once():
        state_dirs.note("runs", "")
        if len(lines("runs")) == 1:
            os._exit(1)

    log = pool.options(retries=1, reentrant=reentrant).actor(Log)
    log.add("old")
    dying, later = log.run(die_once), [log.add(n) for n in range(5)]
    assert [job.result() for job in later] == [1, 2, 3, 4, 5]
    assert (dying.wait(), len(lines("runs"))) == (("done", 2) if reentrant else ("failed", 1))
    assert log.job.attempts == 2


def test_a_cancel_raises_in_the_call_and_ends_the_actor_only_if_that_is_ignored(here, pool):
    def stubborn():
        while True:
            try:
                hold()
            except sexton.Cancelled:
                Path("raised").touch()

    log = pool.options(grace=0.5).actor(Log, "state")
    for _ in range(2):
        running, queued = holding(log), [log.add(n) for n in range(3)]
        assert (
            queued[1].id
            and queued[1].cancel()
            and running.cancel()
            and running.wait(30) == "cancelled"
        )
    time.sleep(0.6)
    assert log.close().result() == ["state", 0, 2, 0, 2]
    running, queued = holding(log, stubborn), log.add(9)
    running.cancel()
    assert "did not return in time" in str(queued.exception(30))
    assert (running.wait(), log.job.state, Path("raised").exists()) == (
        "cancelled",
        "cancelled",
        True,
    )


def test_a_job_that_actors_keep_out_says_so_and_runs_at_the_end():
    warns = pytest.warns(RuntimeWarning, match=r"until an actor ends: job 1 \(Log\)")
    with warns as caught, sexton.Pool(1) as pool:
        pool.actor(Log)
        job = pool.submit(abs, -1)
        procs.until(lambda: len(caught))
        with pytest.raises(TimeoutError, match="cannot start until an actor ends"):
            job.result(0.01)
    assert job.result() == 1


def test_a_job_that_comes_after_an_actor_runs_at_the_end():
    with sexton.Pool(2) as pool:
        log = pool.actor(Log)
        job = pool.options(after=log.job).submit(abs, -1)
    assert (log.job.state, job.result()) == ("done", 1)


def test_on_a_service_it_outlives_its_client_and_the_controller(service):
    hook = "'echo $SEXTON_JOB >>hooks'"
    pid = service.up(f"-j1 --name here {LISTEN} --prolog {hook} --housekeeping {hook}")
    source = """
        class Counter:
            count = 0
            def add(self):
                self.count += 1
                return self.count
        with sexton.connect() as pool:
            print(pool.options(key="counter").actor(Counter).add().result())
    """
    assert [scripts.run(source)[0] for _ in range(2)] == ["1\n", "2\n"]
    with sexton.connect() as pool:
        join(service, pool, ["far"])
        log = pool.options(key="log", node="far").actor(Log)
        jobs = [holding(log), *(log.add(n) for n in range(200))]
        assert jobs[-1].id
        state_dirs.kill(pid)
        Path("go").touch()
        service.up("")
        with log:
            assert log.close().result(60) == list(range(200))
        assert pool.options(key="log").actor(Log).close().result() == []
        assert scripts.run(source)[0] == "3\n"
        service.ok("cancel 1")
        assert pool.audit() == []
    procs.until(lambda: lines("hooks") == ["1", "1"])


def test_a_killed_agent_takes_it_and_its_processes(here):
    with sexton.Pool(1, state="state") as pool:
        log = pool.actor(Log)
        log.run(subprocess.Popen, ["sleep", "600"])
        jobs = [holding(log), log.add(1)]
        os.kill(pool.nodes()[0]["pid"], signal.SIGKILL)
        assert [job.wait(30) for job in (*jobs, log.job)] == ["failed"] * 3
        assert not procs.running("sleep 600") and pool.audit() == []
