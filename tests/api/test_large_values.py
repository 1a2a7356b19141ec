"""Large values are not multiplied, are loaded only when asked for, and survive a cleaner."""

import asyncio
import concurrent.futures as cf
import json
import os
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from support import cli, procs, scripts

import sexton
from sexton.store import mapped

LARGE = 2 << 20

MEASURE = """
import concurrent.futures as cf, json, sys, threading, numpy
SIZE = 100 << 20

def memory(name):
    return int(open("/proc/self/status").read().partition(name)[2].split()[0]) << 10

def growth(work):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = memory("VmRSS:")
    work()
    return round((memory("VmHWM:") - before) / SIZE, 2)

def make(kind):
    if kind == "array":
        return numpy.ones(SIZE, "u1")
    return {"bytes": b"x", "str": "x", "bytearray": bytearray(b"x")}[kind] * SIZE

def submit_and_wait():
    jobs.update((kind, pool.submit(make, kind)) for kind in kinds)
    jobs["output"] = pool.command(f"head -c {SIZE} /dev/zero")
    called = threading.Event()
    jobs["bytes"].add_done_callback(lambda _: called.set())
    cf.wait(jobs.values(), return_when=cf.FIRST_EXCEPTION)
    assert not cf.wait(jobs.values(), return_when=cf.FIRST_EXCEPTION).not_done
    assert called.wait(30) and {job.wait() for job in cf.as_completed(jobs.values())} == {"done"}

def load(job):
    result = job.result()
    assert len(getattr(result, "stdout", result)) == SIZE

def in_worker(value):
    return round(memory("VmHWM:") / SIZE, 2)

kind, *kinds = sys.argv[1:]
jobs, found = {}, {}
with sexton.connect() if kind == "service" else sexton.Pool(2, state=kind or None) as pool:
    if not kind:
        empty, argument = pool.submit(in_worker, numpy.ones(1)).result(), make("bytes")
        found["argument"] = growth(lambda: jobs.update(argument=pool.submit(in_worker, argument)))
        found["worker"] = jobs.pop("argument").result() - empty
    found["wait"] = growth(submit_and_wait)
print(json.dumps(found | {kind: growth(lambda: load(jobs.pop(kind))) for kind in list(jobs)}))
"""
MOST = {"argument": 0.1, "wait": 0.1, "worker": 1.2, "str": 2.1}


@pytest.mark.parametrize("kind", ["", "journalled", "service"])
def test_peak_memory(service, kind):
    pytest.importorskip("numpy")
    if kind == "service":
        service.up()
    kinds = ["bytes", "array", *([] if kind else ["str", "bytearray"])]
    found = json.loads(scripts.quietly(MEASURE, kind, *kinds))
    assert {name: each for name, each in found.items() if each > MOST.get(name, 1.1)} == {}


class Unloadable:
    def __reduce__(self):
        return int, ("no number" + " " * LARGE,)


def fail_with(data):
    raise SystemExit(data)


def test_unread_results_outlast_their_pool_and_hold_no_descriptors(temporary):
    before = procs.descriptors()
    with sexton.Pool(2) as pool:
        jobs = [pool.submit(bytes.__mul__, bytes([n]), LARGE) for n in range(20)]
        unloadable, raised = pool.submit(Unloadable), pool.submit(fail_with, bytes(LARGE))
        command = pool.command(f"head -c {LARGE} /dev/zero; exit 3")
        assert cf.wait([raised, cf.Future()], return_when=cf.FIRST_EXCEPTION).done == {raised}
    assert (procs.descriptors(), os.listdir(temporary)) == (before, [])
    assert (unloadable.wait(), raised.wait(), command.wait()) == ("done", "failed", "failed")

    async def first():
        return await jobs[0], await asyncio.gather(unloadable, return_exceptions=True)

    result, [error] = asyncio.run(first())
    assert result is jobs[0].result()
    assert error is unloadable.exception()
    with pytest.raises(sexton.JobError, match="its result could not be unpickled"):
        unloadable.result()
    assert all(job.result() == bytes([n]) * LARGE for n, job in enumerate(jobs))
    assert raised.exception().code == bytes(LARGE)
    assert (command.exception().returncode, command.exception().stdout) == (3, bytes(LARGE))
    assert str(temporary) not in Path("/proc/self/maps").read_text()


def test_past_the_limit_of_unread_results_they_are_loaded_at_once(monkeypatch):
    monkeypatch.setattr(mapped, "MAX_MAPPED", 2)
    with sexton.Pool(1) as pool:
        jobs = [pool.submit(bytes, LARGE) for _ in range(4)]
    assert all(job.result() == bytes(LARGE) for job in jobs)


def add_one_to_first(array):
    array.flat[0] += 1
    return array


def refuse_thread(_):
    raise RuntimeError("can't start new thread")


@pytest.mark.parametrize("has_threads", [True, False])
def test_an_array_that_comes_back_is_whole_writable_and_private(monkeypatch, has_threads):
    numpy = pytest.importorskip("numpy")
    sent = numpy.arange(3_000_003).reshape(3, -1)
    with sexton.Pool(1) as pool:
        first = pool.submit(add_one_to_first, sent)
        add_one_to_first(first.result())
        last = pool.submit(add_one_to_first, first)
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse_thread)
    second = last.result()
    assert [each.flat[0] for each in (sent, first.result(), second)] == [0, 2, 2]
    assert (second.flat[1:] == sent.flat[1:]).all()


def until_file(path):
    path.with_suffix(".began").touch()
    while not path.exists():
        time.sleep(0.01)


def remove_values(directory):
    for path in Path(directory).glob("sexton-*/*"):
        if path.suffix in (".argument", ".file"):
            path.unlink()


def test_values_that_many_jobs_need_are_put_back(temporary, here, tmp_path):
    table = os.urandom(LARGE)
    Path("input").write_text("text")
    with sexton.Pool(1, None, len, (table,), max_tasks_per_child=1) as pool:
        shared, sends = pool.share(table), pool.options(files="input")
        assert sends.command("cat input").result(30).stdout == b"text"
        pool.submit(until_file, tmp_path / "go")
        procs.until((tmp_path / "go.began").exists)
        queued = [pool.submit(len, shared), pool.submit(lambda: len(table))]
        own = [pool.submit(len, table), pool.command("cat", input=table)]
        assert own[-1].id
        remove_values(temporary)
        (tmp_path / "go").touch()
        assert [job.result(30) for job in queued] == [LARGE, LARGE]
        for job in own:
            with pytest.raises(sexton.JobError, match=r"the file that held it.* was removed from"):
                job.result(30)
        remove_values(temporary)
        assert pool.submit(lambda x: x == table, shared).result(30)
        assert sends.command("cat input").result(30).stdout == b"text"


def test_writing_a_value_makes_its_directory_again(temporary):
    with sexton.Pool(1) as pool:
        pool.submit(int).result(30)
        [directory], controller = Path(temporary).iterdir(), pool.nodes()[0]["pid"]
        os.kill(controller, signal.SIGSTOP)
        try:
            shutil.rmtree(directory)
            job = pool.submit(bytes.upper, b"x" * LARGE)
            assert directory.stat().st_mode & 0o777 == 0o700
        finally:
            os.kill(controller, signal.SIGCONT)
        assert job.result(30) == b"X" * LARGE
        assert pool.submit(lambda: shutil.rmtree(directory) or bytes(LARGE)).result(30)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(len, bytes(LARGE))
    assert not directory.exists()


def test_a_result_that_was_removed_fails_its_job(temporary):
    class RemovesItself:
        def __del__(self):  # in the worker, once it is written and before its client hears of it
            for path in Path(temporary).glob("*/*.result"):
                path.unlink()

        def __reduce__(self):
            return len, (bytes(LARGE),)

    with sexton.Pool(1) as pool, pytest.raises(sexton.JobError, match=r"result .* was removed"):
        pool.submit(RemovesItself).result(30)


def test_a_run_says_that_output_was_removed(temporary, here):
    script = f"touch began$0; until test -e go; do sleep 0.01; done; head -c {LARGE} /dev/zero"
    cleaner = f"rm -f {temporary}/*/*.stdout; touch removed"
    words = cli.words("run -j2 --housekeeping", cleaner, "--", "sh", "-c", script, ":::", "1", "2")
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as run:
        procs.until(lambda: Path("began1").exists() and Path("began2").exists())
        run.send_signal(signal.SIGSTOP)
        try:
            Path("go").touch()
            procs.until(Path("removed").exists)
        finally:
            run.send_signal(signal.SIGCONT)
        assert b"its output is lost" in run.communicate(timeout=30)[1]
    assert run.returncode == 1


def test_a_service_makes_its_directories_again(service, tmp_path):
    controller, table = service.up("-j1"), os.urandom(LARGE)
    blobs, incoming = service.state / "blobs", service.state / "incoming"
    with sexton.connect(initializer=len, initargs=(table,), max_tasks_per_child=1) as pool:
        shared = pool.share(table)
        pool.submit(until_file, tmp_path / "go")
        queued = pool.submit(bytes.upper, table)
        assert queued.id
        procs.until((tmp_path / "go.began").exists)
        shutil.rmtree(blobs)
        os.kill(controller, signal.SIGKILL)
        procs.until(lambda: not procs.alive(controller))
        service.up("-j1")
        (tmp_path / "go").touch()
        assert queued.wait(30) == "done"
        blobs.rename(tmp_path / "1")
        incoming.rename(tmp_path / "2")
        assert pool.submit(bytes.__add__, shared, table).result(30) == 2 * table
        blobs.rename(tmp_path / "3")
        assert len(pool.command(f"head -c {LARGE} /dev/zero").result(30).stdout) == LARGE
    assert queued.result() == table.upper()


def test_wait_raises_for_a_job_that_stays_with_a_service(service, tmp_path):
    controller = service.up()
    pool = sexton.connect()
    job = pool.command("sleep 600")
    procs.until(job.running)
    os.kill(controller, signal.SIGKILL)
    service.state.rename(tmp_path / "moved")
    try:
        with pytest.raises(BrokenProcessPool, match="stays with the service"):
            job.wait(30)
    finally:
        (tmp_path / "moved").rename(service.state)
        service.up()
        pool.shutdown()
