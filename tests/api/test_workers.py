"""A worker's life: who starts it, when it is reused, and the one way in which it ends."""

import concurrent.futures as cf
import os
import pstats
import random
import resource
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import cli, procs

import sexton


def holder(directory):
    """A function that runs until the file `go` is there, and returns its pid."""

    def hold():
        while not (directory / "go").exists():
            time.sleep(0.05)
        return os.getpid()

    return hold


def noter(path):
    def note(word):
        with open(path, "a") as file:
            file.write(f"{word} {os.getpid()}\n")

    return note


def noted(path, word):
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return sorted(int(pid) for first, pid in lines if first == word)


def workers(pool, count, state):
    """Waits until it has so many workers, all in this state."""
    found = []

    def settled():
        found[:] = pool.workers()
        return [each["state"] for each in found] == [state] * count

    procs.until(settled)
    return found


def cpus(pool):
    (node,) = pool.nodes()
    return node["total"]["cpus"], node["free"]["cpus"]


def external(stack, *python):
    argv = [*(python or [sys.executable]), "-m", "sexton", "worker"]
    process = stack.enter_context(subprocess.Popen(argv, preexec_fn=cli.reset_signals))
    stack.callback(process.kill)
    return process


def test_workers_start_ahead_of_need_and_idle_ones_retire(monkeypatch, tmp_path):
    monkeypatch.setenv("SEXTON_IDLE_TIMEOUT", "0.1")
    with sexton.Pool(6) as pool:
        early = {each["pid"] for each in workers(pool, 2, "idle")}
        jobs = [pool.submit(holder(tmp_path)) for _ in range(6)]
        assert {each["job"] for each in workers(pool, 6, "busy")} == {job.id for job in jobs}
        (tmp_path / "go").touch()
        used = {job.result() for job in jobs}
        assert early < used
        kept = {each["pid"] for each in workers(pool, 2, "idle")}
        procs.until(lambda: set(filter(procs.alive, used)) == kept)
        assert pool.submit(os.getpid).result() in kept
        assert pool.options(env={"OTHER": "1"}).submit(os.getpid).result() not in used


def test_a_worker_that_never_registers_is_replaced(monkeypatch, tmp_path):
    (tmp_path / "hangs_once.py").write_text(
        f"import os, time\nif not os.path.exists(mark := {str(tmp_path / 'hung')!r}):\n"
        "    with open(mark, 'w') as file: file.write(str(os.getpid()))\n    time.sleep(600)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("SEXTON_START_TIMEOUT", "3")
    with sexton.Pool(1, preload=["hangs_once"]) as pool:
        assert pool.submit(abs, -1).result() == 1
        assert not procs.alive(int((tmp_path / "hung").read_text()))


def test_preload_imports_once_for_many_fresh_workers(monkeypatch, tmp_path):
    (tmp_path / "heavy.py").write_text("import os\npid = os.getpid()")
    monkeypatch.syspath_prepend(tmp_path)

    def look(_):
        return sys.modules["heavy"].pid, os.getpid(), sys.modules["numpy.random"].random()

    with sexton.Pool(2, max_tasks_per_child=1, preload=["heavy", "numpy.random"]) as pool:
        importers, pids, draws = map(set, zip(*pool.map(look, range(8)), strict=True))
    assert (len(importers), len(pids), len(draws)) == (1, 8, 8)
    with pytest.raises(ValueError, match="names of modules"):
        sexton.Pool(1, preload=["a b"])
    with sexton.Pool(1, preload=["absent"]) as pool, pytest.raises(BrokenProcessPool) as raised:
        pool.submit(int).result()
    assert "No module named 'absent'" in str(raised.value.__cause__)


def test_resize_harms_no_job(tmp_path):
    with sexton.Pool(1) as pool:
        jobs = [pool.submit(holder(tmp_path)) for _ in range(6)]
        pool.resize(4)
        workers(pool, 4, "busy")
        pool.resize(1)
        assert [job.state for job in jobs[4:]] == ["queued"] * 2
        assert pool.audit() == []
        (tmp_path / "go").touch()
        assert [job.wait() for job in jobs] == ["done"] * 6
        workers(pool, 1, "idle")
        assert cpus(pool) == (1, 1)
        with pytest.raises(ValueError, match="max_workers"):
            pool.resize(-1)
        with pytest.raises(ValueError, match="cpus=2"):
            pool.options(cpus=2)


def test_the_finalizer_runs_however_a_worker_is_stopped_but_for_a_kill(tmp_path):
    log, hold = tmp_path / "log", holder(tmp_path)
    note = noter(log)
    life = {"initializer": note, "initargs": ["up"], "finalizer": lambda: note("down")}
    with sexton.Pool(1, max_tasks_per_child=2, **life) as pool:
        spent = [pool.submit(os.getpid).result() for _ in range(2)]
        assert noted(log, "down") == spent[:1] == spent[1:]
        for stop in (sexton.Job.cancel, sexton.Job.kill):
            job = pool.submit(lambda: (sexton.report(os.getpid()), hold()))
            pid = procs.until(lambda job=job: job.progress)  # a call that has not begun stops none
            stop(job)
            job.wait()
            assert (pid in noted(log, "down")) == (stop is sexton.Job.cancel)
        pool.submit(int).result()
    assert noted(log, "down") == [each for each in noted(log, "up") if each != pid]


def test_a_finalizer_that_hangs_is_killed_and_holds_up_no_other_job(tmp_path):
    log = tmp_path / "log"
    note = noter(log)
    pool = sexton.Pool(2, finalizer=lambda: (note("down"), time.sleep(600)))
    job = pool.options(grace=1).submit(lambda: (note("in"), time.sleep(600)))
    (pid,) = procs.until(lambda: noted(log, "in"))
    job.cancel()
    procs.until(lambda: pid not in [each["pid"] for each in pool.workers()])
    assert pool.submit(abs, -1).result() == 1
    assert job.wait() == "cancelled"
    assert noted(log, "down") == [pid] and not procs.alive(pid)
    pool.close(timeout=0)


def test_a_hundred_workers_start_work_and_stop_in_silence(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (limits[1], limits[1]))
    note = noter(tmp_path / "log")
    try:
        with sexton.Pool(100, finalizer=lambda: note("down")) as pool:
            jobs = [pool.submit(holder(tmp_path)) for _ in range(100)]
            workers(pool, 100, "busy")
            (tmp_path / "go").touch()
            pids = sorted({job.result() for job in jobs})
    finally:
        resource.setrlimit(resource.RLIMIT_CORE, limits)
    assert len(pids) == 100 and noted(tmp_path / "log", "down") == pids
    assert procs.below() == []
    assert sorted(os.listdir()) == ["go", "log"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("then", ["pass", "raise RuntimeError"])
def test_sigterm_ends_a_worker_whatever_an_import_makes_of_it(tmp_path, monkeypatch, then):
    (tmp_path / "deaf.py").write_text(
        "import os, signal\n"
        "def function(): pass\n"
        "if 'SEXTON_JOB' in os.environ:\n"
        "    try: signal.raise_signal(signal.SIGTERM)\n"
        f"    except BaseException: {then}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "deaf", raising=False)
    with sexton.Pool(1) as pool:
        job = pool.submit(__import__("deaf").function)
        assert isinstance(job.exception(), sexton.JobCrashed)


def test_kill_two_and_add_one_until_none_is_left(service, tmp_path):
    service.up("-j20 --name here")
    chance, wait = random.Random(1), holder(tmp_path)

    def hold():
        (tmp_path / f"began-{os.environ['SEXTON_JOB']}").touch()
        return wait()

    with ExitStack() as stack:
        pool = sexton.connect()
        stack.callback(pool.close, 0)
        outsiders = [external(stack) for _ in range(3)]
        procs.until(lambda: sum(each["external"] for each in pool.workers()) == 3)
        jobs = {job.id: job for job in [pool.submit(hold) for _ in range(20)]}
        while True:
            found = workers(pool, len(jobs), "busy")
            assert {each["job"] for each in found} == set(jobs)
            assert cpus(pool) == (20, 20 - len(jobs))
            if len(jobs) % 5 == 0:
                assert pool.audit() == []
            if len(jobs) == 20:
                assert sum(each["external"] for each in found) == 3
            if not jobs:
                break
            for victim in chance.sample(found, min(2, len(found))):
                # A busy worker may not have claimed its job yet, which would then run elsewhere.
                procs.until((tmp_path / f"began-{victim['job']}").exists)
                os.kill(victim["pid"], chance.choice([signal.SIGKILL, signal.SIGTERM]))
                assert isinstance(jobs.pop(victim["job"]).exception(), sexton.JobCrashed)
                assert victim["pid"] not in [each["pid"] for each in pool.workers()]
            if len(found) == 10:
                outsiders.append(external(stack))
                procs.until(lambda: len(pool.workers()) == 9)
            if len(found) > 1:
                job = pool.submit(hold)
                jobs[job.id] = job
        for process in outsiders:
            process.wait(30)


def test_an_external_worker_brings_its_packages_and_ends_with_the_agent(service, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (packages,) = (tmp_path / "other").glob("lib/*/site-packages")
    ours = [sysconfig.get_path("purelib"), str(Path(sexton.__file__).parent.parent)]
    (packages / "ours.pth").write_text("\n".join(ours))
    (packages / "only_there.py").write_text("def answer(): return 42")
    assert b"sexton up" in cli.sexton("worker").stderr
    service.up("-j1 --name here")
    note = noter(tmp_path / "log")

    def ask():
        return __import__("only_there").answer(), os.getpid()

    with ExitStack() as stack:
        process = external(stack, tmp_path / "other/bin/python", "-m", "cProfile", "-o", "profile")
        pool = stack.enter_context(sexton.connect(finalizer=lambda: note("down")))
        (offered,) = procs.until(lambda: [each for each in pool.workers() if each["external"]])
        assert procs.parent(offered["pid"]) == process.pid
        assert pool.submit(ask).result() == (42, offered["pid"])
        assert "external" in service.ok("workers")
        pool.shutdown()
        procs.until(
            lambda: {each["pid"] for each in service.json("workers")} - {offered["pid"], None}
        )
        service.ok("down")
        assert process.wait(30) == 0
    assert offered["pid"] in noted(tmp_path / "log", "down")
    assert "answer" in pstats.Stats("profile").get_stats_profile().func_profiles


@pytest.mark.parametrize("end", ["cancel", "interrupt", "keeper killed", "agent killed"])
def test_an_external_worker_keeps_the_same_promises(service, end):
    service.up("-j1 --name here")
    with ExitStack() as stack:
        process = external(stack)
        pool = sexton.connect()
        stack.callback(pool.close, 0)
        procs.until(lambda: [each for each in pool.workers() if each["external"]])
        job = pool.options(grace=0.1).submit(os.system, "trap '' TERM; setsid sleep 600 & wait")
        (sleeper,) = cli.sleepers(1)
        assert sleeper in procs.below(process.pid)
        if end == "cancel":
            job.cancel()
        elif end == "agent killed":
            os.kill(service.node("here")["pid"], signal.SIGKILL)
            process.wait(30)
            service.up("-j1 --name here")
        else:
            process.send_signal(signal.SIGINT if end == "interrupt" else signal.SIGKILL)
        assert not cf.wait([job], 30).not_done
        assert not procs.alive(sleeper)
        if end == "cancel":  # it offers a fresh one
            procs.until(lambda: [each for each in pool.workers() if each["external"]])
        else:
            process.wait(30)
        assert pool.submit(abs, -1).result() == 1
        assert pool.audit() == []
