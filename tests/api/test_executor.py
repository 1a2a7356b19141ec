"""The contract of `concurrent.futures.Executor`, and what a Job adds to that of a Future."""

import asyncio
import concurrent.futures as futures
import gc
import itertools
import os
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from support import procs

import sexton


@pytest.fixture
def gate(tmp_path):
    """`procs.until(gate.exists)` runs until the test touches it."""
    return tmp_path / "gate"


def begin(pool, tmp_path, on_sigterm=None):
    """Returns an endless job once its function runs, and its pid."""
    mark = tmp_path / os.urandom(4).hex()

    def endless():
        if on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)
        mark.symlink_to(str(os.getpid()))
        while True:
            time.sleep(0.01)

    job = pool.submit(endless)
    procs.until(lambda: mark.is_symlink() and job.running())
    return job, int(os.readlink(mark))


def test_a_job_is_a_future(pool):
    job = pool.submit(dict, fn=1, self=2)
    assert isinstance(pool, futures.Executor) and isinstance(job, futures.Future)
    assert job.result() == {"fn": 1, "self": 2}
    assert (job.wait(), job.state, job.reason, job.exception()) == ("done", "done", None, None)
    assert (job.cancel(), job.kill()) == (False, False)
    assert (job.done(), job.running(), job.cancelled()) == (True, False, False)
    assert type(job.id) is int and pool.submit(int).id > job.id


def test_an_exception_is_raised_as_itself_with_its_traceback(pool):
    def explode():
        raise KeyError("lost", 2)

    job = pool.submit(explode)
    with pytest.raises(KeyError) as caught:
        job.result()
    assert caught.value.args == ("lost", 2)
    assert "in explode" in str(caught.value.__cause__)
    assert (job.state, job.reason) == ("failed", "exception")


def test_waits_time_out_and_harm_nothing(pool, gate):
    job = pool.submit(procs.until, gate.exists)
    for wait, timeout in itertools.product((job.result, job.exception, job.wait), (0, 0.01)):
        with pytest.raises(TimeoutError):
            wait(timeout)
    assert futures.wait([job], timeout=0.01).not_done == {job}
    gate.touch()
    assert job.result() is True


def test_wait_with_each_return_when(pool, gate):
    slow, good = pool.submit(procs.until, gate.exists), pool.submit(int)
    assert futures.wait([slow, good], return_when=futures.FIRST_COMPLETED) == ({good}, {slow})
    jobs = [slow, good, bad := pool.submit(int, "x")]
    assert futures.wait(jobs, return_when=futures.FIRST_EXCEPTION) == ({good, bad}, {slow})
    gate.touch()
    assert futures.wait(jobs, return_when=futures.ALL_COMPLETED) == (set(jobs), set())


def test_as_completed(pool, gate):
    slow, quick = pool.submit(procs.until, gate.exists), pool.submit(int)
    completed = futures.as_completed([slow, quick, quick])
    assert next(completed) is quick
    gate.touch()
    assert list(completed) == [slow]


def test_a_callback_that_raises_stops_no_other(pool, gate, caplog):
    seen = queue.SimpleQueue()
    job = pool.submit(procs.until, gate.exists)
    job.add_done_callback(lambda _: 1 / 0)
    job.add_done_callback(seen.put)
    gate.touch()
    assert seen.get(timeout=30) is job
    assert "ZeroDivisionError" in caplog.text
    job.add_done_callback(seen.put)
    assert seen.get_nowait() is job


def test_a_callback_may_block_submit_and_shut_down(pool, gate):
    seen, release = queue.SimpleQueue(), threading.Event()

    def callback(_):
        seen.put(pool.submit(abs, -1).result())
        release.wait(30)
        pool.shutdown()
        seen.put("shut")

    pool.submit(procs.until, gate.exists).add_done_callback(callback)
    gate.touch()
    assert seen.get(timeout=30) == 1
    assert pool.submit(abs, -2).result(20) == 2
    release.set()
    assert seen.get(timeout=30) == "shut"


def test_map_keeps_order_and_stops_at_the_shortest(pool):
    for chunksize, buffersize in itertools.product((1, 7, 500), (None, 1, 3)):
        results = pool.map(pow, range(50), [2] * 40, chunksize=chunksize, buffersize=buffersize)
        assert list(results) == [n * n for n in range(40)]
    assert list(pool.map(abs, [])) == []


def test_map_raises_in_its_place(pool):
    results = pool.map(int, ["1", "x", "3"])
    assert next(results) == 1
    with pytest.raises(ValueError, match="'x'"):
        next(results)


def test_map_refuses_bad_sizes_at_once(pool):
    for bad in ({"chunksize": 0}, {"buffersize": 0}, {"buffersize": 1.5}):
        with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
            pool.map(abs, [1], **bad)


def test_map_withdraws_the_rest_at_its_timeout(pool, gate, tmp_path):
    def work(name):
        procs.until(gate.exists)
        (tmp_path / name).touch()

    with pytest.raises(TimeoutError):
        next(pool.map(work, "abcdef", timeout=0.05))
    assert pool.submit(int).id  # the controller has now heard all that came before
    gate.touch()
    pool.shutdown()
    assert set(os.listdir(tmp_path)) <= {"gate", "a", "b"}


def test_map_reads_an_endless_input_only_so_far_ahead(pool):
    numbers = itertools.count()
    results = pool.map(str, numbers, buffersize=4)
    assert list(itertools.islice(results, 3)) == ["0", "1", "2"]
    assert next(numbers) == 7


def test_each_worker_is_initialized_once_and_serves_max_tasks(tmp_path):
    def note(name):
        with open(tmp_path / name, "a") as file:
            print(os.getpid(), file=file)

    with sexton.Pool(1, None, note, ("log",), max_tasks_per_child=3) as pool:
        pids = list(pool.map(lambda _: str(os.getpid()), range(8)))
    assert [len(list(group)) for _, group in itertools.groupby(pids)] == [3, 3, 2]
    assert (tmp_path / "log").read_text().split() == pids[::3]


@pytest.mark.parametrize(
    ("initializer", "words"),
    [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: os._exit(3), "status 3"), (sys.exit, "Exit")],
)
def test_a_bad_initializer_breaks_the_pool(initializer, words):
    with sexton.Pool(2, initializer=initializer) as pool:
        error = pool.submit(int).exception()
        assert isinstance(error, BrokenProcessPool)
        assert words in f"{error} {error.__cause__}"
        with pytest.raises(BrokenProcessPool):
            pool.submit(int)


def test_shutdown_finishes_the_work_and_takes_no_more(pool):
    jobs = [pool.submit(abs, -n) for n in range(50)]
    pool.shutdown()
    assert procs.below() == []
    assert [job.result(0) for job in jobs] == list(range(50))
    for submit in (
        lambda: pool.submit(int),
        lambda: pool.submit(len, bytes(1 << 20)),
        lambda: pool.map(int, "1"),
        lambda: pool.command("true"),
    ):
        with pytest.raises(RuntimeError, match="after shutdown"):
            submit()


def test_cancel_futures_spares_what_has_begun(pool, gate):
    begun = [pool.submit(procs.until, gate.exists) for _ in range(2)]
    queued = [pool.submit(int) for _ in range(20)]
    procs.until(lambda: all(job.running() for job in begun))
    pool.shutdown(wait=False, cancel_futures=True)
    assert {job.wait() for job in queued} == {"cancelled"}
    assert all(job.cancelled() for job in queued)
    gate.touch()
    assert [job.result() for job in begun] == [True, True]


@pytest.mark.parametrize(
    "start",
    [
        "main()",
        "threading.Thread(target=lambda: (threading.main_thread().join(), main())).start()",
        "multiprocessing.get_context('fork').Process(target=main).start()",
    ],
)
def test_exit_without_shutdown_finishes_the_work(start):
    script = f"""if True:
        import multiprocessing, sexton, threading
        def main():
            global pool
            pool = sexton.Pool(1)
            for n in range(3):
                pool.submit(print, n)
        {start}
    """
    if "threading" in start and sys.version_info[:2] == (3, 12):
        pytest.skip("Python 3.12 starts no thread once the main one has ended")
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr, done.returncode) == ("0\n1\n2\n", "", 0)
    assert procs.below() == []


def test_a_forgotten_pool_finishes_its_work_and_ends(gate, temporary):
    view = sexton.Pool(1).options(name="view")
    gc.collect()
    job = view.submit(procs.until, gate.exists)
    del view
    gate.touch()
    assert job.result() is True
    procs.until(lambda: not procs.below() and not os.listdir(temporary))


def test_nothing_of_finished_work_is_kept(pool, temporary):
    argument = {bytes(1 << 20)}
    of_the_pool = {*Path(temporary).rglob("*.argument")}  # the sources of its client's modules

    def function(value):
        return value

    job = pool.submit(function, argument)
    job.add_done_callback(id)
    results = pool.map(set, ["a", "b"])
    references = list(map(weakref.ref, (function, argument, job, job.result(), next(results))))
    del function, argument, job
    procs.until(lambda: not any(reference() is not None for reference in references))
    procs.until(lambda: {*Path(temporary).rglob("*.argument")} <= of_the_pool)
    procs.until(lambda: not [*Path(temporary).rglob("*.result")])


def test_a_queued_job_that_is_cancelled_never_runs(pool, tmp_path, gate):
    whole = pool.options(cpus=2)
    first, job = whole.submit(procs.until, gate.exists), whole.submit((tmp_path / "ran").touch)
    assert job.state == "queued"
    assert job.cancel() and job.cancelled() and job.cancel()
    assert (job.wait(), job.reason) == ("cancelled", "cancel")
    with pytest.raises(futures.CancelledError):
        job.result()
    gate.touch()
    pool.shutdown()
    assert first.result() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("stop_mode", ["cancel", "kill"])
def test_a_running_job_is_stopped(pool, tmp_path, stop_mode):
    job, pid = begin(pool, tmp_path)
    seen = queue.SimpleQueue()
    job.add_done_callback(lambda _: seen.put(procs.alive(pid)))
    assert job.state == "running"
    assert getattr(job, stop_mode)() and job.cancelled()
    assert seen.get(timeout=30) is False
    assert (job.state, job.reason) == ("cancelled", stop_mode)


def test_a_cancelled_job_is_not_ready_until_it_is_gone(pool, tmp_path):
    job, pid = begin(pool.options(grace="1h"), tmp_path, signal.SIG_IGN)
    job.cancel()
    procs.until(lambda: job.state == "stopping")
    assert futures.wait([job], timeout=0.01).not_done == {job}
    with pytest.raises(TimeoutError):
        job.result(0)
    assert job.kill()
    assert list(futures.as_completed([job], 30)) == [job]
    assert not procs.alive(pid)
    assert job.reason == "cancel"


def test_close_kills_at_its_timeout(pool, tmp_path):
    job, _ = begin(pool.options(grace="1h"), tmp_path, signal.SIG_IGN)
    pool.close(timeout=0.01)
    assert job.cancelled() and procs.below() == []


def test_asyncio_runs_jobs_and_stops_them(pool):
    async def main():
        loop = asyncio.get_running_loop()
        assert await loop.run_in_executor(pool, pow, 2, 5) == 32
        with pytest.raises(ValueError):
            await loop.run_in_executor(pool, int, "x")
        task = loop.run_in_executor(pool, subprocess.call, ["sleep", "987"])
        (pid,) = await asyncio.to_thread(procs.until, lambda: procs.running("sleep 987"))
        task.cancel()
        await asyncio.to_thread(procs.until, lambda: not procs.alive(pid))

    asyncio.run(main())


def test_many_threads_submit(pool):
    def submit(thread):
        jobs = [pool.submit(lambda n: (thread, n), n) for n in range(100)]
        assert [job.result() for job in jobs] == [(thread, n) for n in range(100)]
        return [job.id for job in jobs]

    with futures.ThreadPoolExecutor(12) as threads:
        assert len(set(itertools.chain(*threads.map(submit, range(12))))) == 1200


def test_commands_as_argv_and_as_text(pool):
    done = pool.command(["printf", "%s|", "a b", "$HOME", Path("p"), b"\xff", "\udcfe"]).result()
    assert (done.returncode, done.stdout, done.stderr) == (0, b"a b|$HOME|p|\xff|\xfe|", b"")
    done = pool.command("echo $((1 + 2)); echo é >&2").result()
    assert (done.stdout, done.stderr) == (b"3\n", "é\n".encode())


def test_input_and_output_of_any_size(pool):
    for size in (0, 1, 4096, 4097, 16385, 5 << 20):
        data = os.urandom(size)
        done = pool.command(["tee", "/dev/stderr"], input=data).result()
        assert done.stdout == done.stderr == data
    assert pool.command("cat", input="é").result().stdout == "é".encode()
    assert pool.command("true", input=bytes(1 << 20)).wait() == "done"


def test_a_command_that_fails(pool):
    job = pool.command("echo out; echo why >&2; exit 3")
    error = job.exception()
    assert isinstance(error, sexton.CommandFailed)
    assert isinstance(error, subprocess.CalledProcessError)
    assert (error.returncode, error.stdout, error.stderr) == (3, b"out\n", b"why\n")
    assert "status 3: why" in str(error) and job.reason == "exit"
    copy = pool.submit(lambda error: error, error).result()
    assert (copy.returncode, copy.stdout, str(copy)) == (3, b"out\n", str(error))
    job = pool.command("kill -USR1 $$")
    assert "SIGUSR1" in str(job.exception()) and job.reason == "signal"


def test_a_missing_program_or_directory_is_named(pool, tmp_path):
    with pytest.raises(sexton.CommandFailed, match=r"no-such-program.*No such file"):
        pool.command(["no-such-program"]).result()
    elsewhere = pool.options(cwd=tmp_path / "nowhere")
    for job in (elsewhere.command("true"), elsewhere.submit(int)):
        with pytest.raises(sexton.JobError, match="nowhere"):
            job.result()


def test_a_script_needs_no_shebang(pool, tmp_path):
    script = tmp_path / "script"
    script.write_text('echo "$1"\n')
    assert "Permission denied" in str(pool.command([script]).exception())
    script.chmod(0o755)
    assert pool.command([script, "a b"]).result().stdout == b"a b\n"


def test_a_malformed_command_is_refused_at_once(pool):
    for argv in ([], [""], ["echo", 1], ["echo", "a\0"], None, ["echo", "x" * (3 << 20)]):
        with pytest.raises((TypeError, ValueError)):
            pool.command(argv)


@pytest.mark.parametrize("on_pilot", [False, True])
def test_one_worker_runs_calls_in_order_though_some_are_slow(on_pilot):
    def begin(number):
        began = time.monotonic()
        if number % 50 == 49:  # long enough for those behind it to be given back
            time.sleep(0.025)
        return began

    with sexton.Pool(0 if on_pilot else 1) as pool:
        if on_pilot:  # there the report of a slow call is delayed, and all that follow it
            pool.add_pilot("local", cpus=1)
        for _ in range(5):
            jobs = []
            for number in range(300):
                jobs.append(pool.submit(begin, number))
                time.sleep(0.0005)
            times = [job.result() for job in jobs]
            assert times == sorted(times)
