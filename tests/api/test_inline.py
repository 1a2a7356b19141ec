"""An inline pool runs its jobs in the client."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool

import pytest
from support import procs

import sexton


@pytest.fixture
def inline():
    with sexton.Pool(2, inline=True) as pool:
        yield pool


def where():
    return os.getpid(), threading.get_ident()


def test_calls_run_in_the_calling_thread(inline):
    jobs = [inline.submit(where) for _ in range(2)]
    assert [job.result() for job in as_completed(jobs)] == [where()] * 2
    assert [(job.id, job.wait(), job.cancel()) for job in jobs] == [
        (n, "done", False) for n in (1, 2)
    ]
    assert isinstance(inline, sexton.Pool) and isinstance(jobs[0], sexton.Job)
    assert list(inline.map(pow, [1, 2, 3], [2] * 3, chunksize=2, buffersize=1)) == [1, 4, 9]
    assert inline.submit(sum, inline.share([1, 2])).result() == 3
    assert procs.below() == []


def test_the_variable_serves_pools_subclasses_and_connect(monkeypatch):
    class Counting(sexton.Pool):
        count = 0

        def submit(self, *args):
            self.count += 1
            return super().submit(*args)

    monkeypatch.setenv("SEXTON_INLINE", "1")
    for pool in (sexton.Pool(0), sexton.connect(), counting := Counting()):
        assert pool.submit(where).result() == where()
        pool.restart_workers()
    assert counting.count == 1
    with sexton.Pool(1, inline=False) as pool:
        assert pool.submit(os.getpid).result() != os.getpid()
    monkeypatch.setenv("SEXTON_INLINE", "maybe")
    with pytest.raises(ValueError, match="SEXTON_INLINE is 'maybe'"):
        sexton.Pool()


def test_calls_from_several_threads_take_turns(inline):
    inside = threading.Lock()

    def alone(_):
        assert inside.acquire(blocking=False)
        subprocess.run("true")
        inside.release()

    with ThreadPoolExecutor(4) as threads:
        jobs = list(threads.map(lambda n: inline.submit(alone, n), range(20)))
    assert [job.state for job in jobs] == ["done"] * 20


def test_a_failure_keeps_its_frames(inline):
    def fail(n):
        return 1 / n

    job = inline.submit(fail, 0)
    assert (job.state, job.reason) == ("failed", "exception")
    with pytest.raises(ZeroDivisionError, match=r"item 1 of the map: fail\(0\)") as caught:
        list(inline.map(fail, [1, 0]))
    assert caught.traceback[-1].locals == {"n": 0}
    assert isinstance(inline.submit(sys.exit, 3).exception(), SystemExit)
    assert inline.options(after=job).submit(int).reason == "dependency"


def test_options_hold_for_the_job_only(inline, tmp_path):
    def look():
        assert os.environ["SEXTON_ATTEMPT"] == "3"
        return os.getcwd(), os.environ["COLOUR"], os.listdir(os.environ["SEXTON_SCRATCH"])

    before = os.getcwd(), dict(os.environ)
    view = inline.options(cwd=tmp_path, env={"COLOUR": "red"}, retries=2, cpus=8)
    assert view.submit(look).result() == (str(tmp_path), "red", [])
    done = view.command("cat; echo $COLOUR; pwd", input="in ").result()
    assert done.stdout.decode() == f"in red\n{tmp_path}\n"
    assert (os.getcwd(), os.environ) == before


def test_a_command_fails_as_on_any_pool(inline):
    assert inline.command("exit 3").exception().returncode == 3
    assert inline.command(["no-such-program"]).exception().returncode == 127
    assert isinstance(inline.command("kill -9 $$").exception(), sexton.JobCrashed)


def test_the_initializer_and_finalizer_run_once():
    log = []
    with sexton.Pool(
        2, None, log.append, ["up"], finalizer=lambda: log.append("down"), inline=True
    ) as pool:
        list(pool.map(log.append, "ab"))
    pool.close()
    assert log == ["up", "a", "b", "down"]
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(int)
    broken = sexton.Pool(initializer=int, initargs=["x"], inline=True)
    assert isinstance(broken.submit(int).exception(), BrokenProcessPool)
    with pytest.raises(BrokenProcessPool, match="invalid literal"):
        broken.submit(int)


def test_a_job_reports_and_submits_also_from_its_threads(inline):
    def total(n):
        for step in range(3):
            sexton.report((n, step))
        with sexton.current_pool() as pool, ThreadPoolExecutor(1) as threads:
            return n and n + threads.submit(pool.submit, total, n - 1).result().result()

    job = inline.submit(total, 3)
    assert (job.result(), job.progress) == (6, (3, 2))
    with pytest.raises(RuntimeError, match="only inside"):
        sexton.current_pool()


def test_what_it_cannot_do_is_said(inline, tmp_path):
    with pytest.warns(RuntimeWarning, match="does not use timeout, key"):
        inline.options(timeout=1, key="k")
    with pytest.warns(RuntimeWarning, match="does not use state"):
        sexton.Pool(state=tmp_path / "state", inline=True)
    for refused in (
        lambda: inline.options(files="a"),
        lambda: inline.options(nodes=2),
        lambda: inline.add_pilot("local"),
        inline.events,
        inline.audit,
    ):
        with pytest.raises(ValueError, match="an inline pool"):
            refused()


def test_a_breakpoint_stops_in_the_call_and_quit_ends_the_program(tmp_path):
    script = """if True:
        import sexton
        def work(n):
            breakpoint()
            return n
        print(list(sexton.Pool().map(work, [7, 8, 9])))
    """
    env = os.environ | {"SEXTON_INLINE": "1", "PYTHONBREAKPOINT": ""}
    typed = "p n * 100\nc\np n * 100\nq\ny\np n * 100\nc\n"
    argv = [sys.executable, "-c", script]
    done = subprocess.run(argv, input=typed, env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert [str(n) in done.stdout for n in (700, 800, 900)] == [True, True, False]
