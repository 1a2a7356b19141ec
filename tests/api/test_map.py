"""`map` with slow inputs, results as they come, failures, automatic chunks and a progress bar."""

import contextvars
import itertools
import os
import pickle
import re
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool

import pytest
from support import cli, procs, scripts, tmux

import sexton
from sexton.client.map import reader

SLOW_S = 0.03


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """An input counts as slow sooner, so that these tests need not sleep for long."""
    monkeypatch.setattr(reader, "_PATIENCE_S", SLOW_S / 3)


@pytest.fixture
def inline():
    with sexton.Pool(inline=True) as pool:
        yield pool


def slowly(items):
    for item in items:
        time.sleep(SLOW_S)
        yield item


def blocked(gate, before, after):
    yield from before
    assert gate.wait(60)
    yield from after


def check_first_result_comes_early(pool):
    for chunksize, buffersize, ordered in itertools.product((1, "auto"), (None, 3), (True, False)):
        gate = threading.Event()
        options = {"chunksize": chunksize, "buffersize": buffersize, "ordered": ordered}
        results = pool.map(abs, blocked(gate, [-1], range(-2, -9, -1)), **options)
        assert next(results) == 1
        gate.set()
        assert (list if ordered else sorted)(results) == list(range(2, 9))


# Slow inputs


def test_the_first_result_comes_while_the_input_blocks(pool, inline):
    check_first_result_comes_early(pool)
    check_first_result_comes_early(inline)
    gate = threading.Event()
    results = pool.map(abs, blocked(gate, range(1001), [1001]), chunksize="auto")
    assert list(itertools.islice(results, 1001)) == list(range(1001))
    gate.set()
    assert list(results) == [1001]


def test_a_parent_lends_its_only_cpu_while_it_waits_for_input_or_results(tmp_path):
    def parent():
        gate, pool = threading.Event(), sexton.current_pool()
        for options in ({}, {"ordered": False}, {"chunksize": "auto"}, {"buffersize": 2}):
            gate.clear()
            results = pool.map(abs, (n for n in (-1, -2) if n == -1 or gate.wait(60)), **options)
            assert next(results) == 1
            gate.set()
            assert list(results) == [2]
        pool.map(os.mkdir, (time.sleep(0.06) or tmp_path / name for name in "abc"))
        pool.shutdown()
        return sorted(os.listdir(tmp_path))

    with sexton.Pool(1) as pool:
        assert pool.submit(parent).result() == ["a", "b", "c"]


def test_a_pipe_and_a_flag_may_wait_for_the_first_result(pool):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        os.write(cat.stdin.fileno(), b"1\n")
        results = pool.map(int, cat.stdout)
        assert next(results) == 1
        cat.stdin.close()
        assert list(results) == []
    seen, taken = False, []
    results = pool.map(abs, (n for n in (1, 2) if n == 1 or procs.until(lambda: seen and taken)))
    taken.append(next(results))
    seen = True
    assert (taken, list(results)) == ([1], [2])


@pytest.mark.parametrize("is_inline", [False, True])
def test_a_shutdown_waits_for_the_input(tmp_path, is_inline):
    pool, gate = sexton.Pool(1, inline=is_inline), threading.Event()
    for chunksize in (1, 2, "auto"):
        paths = [tmp_path / f"{chunksize} {n}" for n in range(5)]
        pool.map(os.mkdir, blocked(gate, paths[:1], paths[1:]), chunksize=chunksize)
    if not is_inline:
        pool.shutdown(wait=False)
        with pytest.raises(RuntimeError, match="after shutdown"):
            pool.submit(int)
    gate.set()
    pool.shutdown()
    assert len(os.listdir(tmp_path)) == 15


def test_the_exit_waits_for_the_input_and_shows_its_exception(here):
    stdout, stderr = scripts.run("""
        import os, threading
        def names(kind):
            yield f"{kind}1"
            threading.main_thread().join()
            yield f"{kind}2"
            raise KeyError(kind)
        pool = sexton.Pool(1)
        pool.map(os.mkdir, names("dropped"))
        kept = pool.map(os.mkdir, names("kept"), chunksize="auto")
        sexton.Pool(inline=True).map(os.mkdir, names("inline"))
    """)
    for kind in ("dropped", "kept", "inline"):
        assert (here / f"{kind}2").exists() and stderr.count(f"KeyError: '{kind}'") == 1
    assert stdout == ""


@pytest.mark.parametrize("end", ["close", "cancel_futures"])
def test_ending_the_pool_stops_the_reading(pool, end):
    gate, rest = threading.Event(), iter(range(100))
    maps = [pool.map(abs, blocked(gate, [1], rest), chunksize=size) for size in (1, "auto")]
    assert list(map(next, maps)) == [1, 1]
    pool.close() if end == "close" else pool.shutdown(cancel_futures=True)
    for results in maps:
        with pytest.raises(CancelledError, match="stopped at item 1 of its input"):
            next(results)
    gate.set()
    procs.until(lambda: not [each for each in threading.enumerate() if "sexton" in each.name])
    assert next(rest) == 2  # each finished the read that it was in


def test_ctrl_c_ends_a_program_that_waits_for_its_stdin(here):
    source = """
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for result in sexton.Pool(1).map(int, sys.stdin.buffer, return_exceptions=True):
            print(result, flush=True)
    """
    with scripts.start(source) as process:
        print(7, file=process.stdin, flush=True)
        assert process.stdout.readline() == "7\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
        assert process.stderr.read().endswith("KeyboardInterrupt\n")


def test_an_inputs_exception_and_the_timeout_are_raised(pool):
    with pytest.raises(ZeroDivisionError):
        list(pool.map(abs, (1 / n for n in (1, 0))))
    gate = threading.Event()
    for options in ({}, {"ordered": False}, {"chunksize": "auto", "return_exceptions": True}):
        gate.clear()
        results = pool.map(abs, blocked(gate, [1], (1 / n for n in (1, 0))), **options)
        gate.set()
        assert [next(results), next(results)] == [1, 1]
        with pytest.raises(ZeroDivisionError):
            next(results)
    gate.clear()
    with pytest.raises(TimeoutError, match="still waiting for item 0 of its input"):
        next(pool.map(abs, blocked(gate, [], [1]), timeout=0.05))
    gate.set()


def test_an_endless_generator_is_read_only_so_far_ahead(pool, monkeypatch):
    monkeypatch.setattr(reader, "_PATIENCE_S", 60)
    for chunksize, expected in ((1, 104), (5, 120), ("auto", 104)):
        numbers = itertools.count()
        results = pool.map(abs, (n for n in numbers), chunksize=chunksize, buffersize=4)
        assert list(itertools.islice(results, 100)) == list(range(100))
        assert expected <= next(numbers) <= expected + 3 * (chunksize == "auto")
    pool.map(abs, (n for n in numbers), buffersize=1, progress=True)  # its threads must end


def test_a_slow_input_that_is_tied_to_the_caller_is_read_there(pool, tmp_path):
    database, local = sqlite3.connect(":memory:"), threading.local()
    local.scale = 10

    def rows():
        for (n,) in slowly(database.execute("VALUES (1), (2)")):
            yield n

    for buffersize in (None, 1):
        assert list(pool.map(abs, rows(), buffersize=buffersize)) == [1, 2]
    database.close()
    assert list(pool.map(abs, (n * local.scale for n in slowly([1, 2])))) == [10, 20]
    (tmp_path / "lines").write_text("1\n2\n")
    with open(tmp_path / "lines") as file:
        from_file = pool.map(int, slowly(file))
        assert not file.closed
    with subprocess.Popen(["seq", "2"], stdout=subprocess.PIPE) as seq:
        from_pipe = pool.map(int, slowly(seq.stdout))
    assert list(from_file) == list(from_pipe) == [1, 2]


def test_a_slow_input_does_not_see_what_the_caller_changes_next(pool):
    def in_a_loop():
        maps = []
        for scale in (1, 10):
            maps.append(pool.map(abs, (n * scale for n in slowly([1, 2]))))
        return itertools.chain(*maps)

    def in_a_comprehension():
        return itertools.chain(*[pool.map(abs, (n * k for n in slowly([1, 2]))) for k in (1, 10)])

    def in_a_list():
        items = [1, 2, 10, 20]
        results = pool.map(abs, slowly(items))
        items.clear()
        return results

    def from_one_iterator():
        numbers = slowly([1, 2, 10, 20])
        results = pool.map(abs, itertools.islice(numbers, 2))
        rest = list(numbers)
        return [*results, *rest]

    def beside_the_results():
        noted = []
        results = pool.map(abs, (noted.append(n) or n for n in slowly([1, 2, 10, 20])))
        return [n for n, _ in zip(noted, results, strict=True)]

    for case in (in_a_loop, in_a_comprehension, in_a_list, from_one_iterator, beside_the_results):
        assert list(case()) == [1, 2, 10, 20], case.__name__


def test_a_change_after_the_last_result_does_not_hold_map_back(pool, tmp_path):
    for name in "ab":
        gate = tmp_path / name
        results = pool.map(abs, (n for n in (1, 2) if n == 1 or procs.until(gate.exists)))
        assert next(results) == 1
        gate.touch()
        assert list(results) == [2]


def test_later_items_keep_the_context_of_the_call(pool, monkeypatch):
    variable, gate = contextvars.ContextVar("variable"), threading.Event()
    variable.set("MAP_TEST")
    monkeypatch.setenv("MAP_TEST", "before")
    results = pool.map(os.getenv, (variable.get() for _ in blocked(gate, [1], [2])))
    variable.set("PATH")
    monkeypatch.setenv("MAP_TEST", "after")
    assert pool.submit(os.getenv, "MAP_TEST").result() == "after"
    gate.set()
    assert list(results) == ["before", "before"]


def test_an_input_may_reuse_a_buffer(pool, inline):
    import numpy

    def reused(buffer, wrap):
        for buffer[0] in range(40):
            time.sleep(SLOW_S * (buffer[0] == 3))
            yield wrap(buffer)

    cases = [(bytearray(1), lambda b: [b]), (numpy.zeros(2), lambda b: (b[:1],))]
    for each, chunksize, case in itertools.product((pool, inline), (1, "auto"), cases):
        results = each.map(lambda item: int(item[0][0]), reused(*case), chunksize=chunksize)
        assert list(results) == list(range(40))


def test_a_map_may_read_another(pool):
    gate = threading.Event()
    results = pool.map(str, pool.map(abs, blocked(gate, [-1], [-2]), buffersize=2))
    assert next(results) == "1"
    pool.shutdown(wait=False)
    gate.set()
    assert list(results) == ["2"]


# Order and failures


def test_results_come_as_they_finish(pool, tmp_path):
    def work(n):
        return n or (procs.until((tmp_path / "gate").exists) and 0)

    results = pool.map(work, range(4), ordered=False)
    assert sorted(itertools.islice(results, 3)) == [1, 2, 3]
    with pytest.raises(TimeoutError) as caught:
        next(pool.map(work, [0], ordered=False, return_exceptions=True, timeout=0.01))
    assert caught.value.__notes__ == ["In item 0 of the map: work(0)"]
    (tmp_path / "gate").touch()
    assert list(results) == [0]
    with pytest.raises(ValueError) as caught:
        list(pool.map(int, "12x4", ordered=False, chunksize=2))
    assert caught.value.__notes__ == ["In item 2 of the map: int('x')"]


def test_each_item_fails_alone(pool, inline):
    class Picky(Exception):
        def __init__(self, a, b):
            super().__init__(a)

    def work(kind):
        if kind == "picky":
            raise Picky(1, 2)
        made = {"lock": threading.Lock, "exit": sys.exit, "value": KeyError}
        return made.get(kind, lambda: [int(kind)])()

    items = ["0", "x", "lock", "picky", "exit", "value", "6", threading.Lock(), "8"]
    for chunksize, buffersize in ((1, None), (7, 1), (100, None), ("auto", None)):
        options = {"chunksize": chunksize, "buffersize": buffersize, "return_exceptions": True}
        found = list(pool.map(work, items, **options))
        assert [found[0], found[6], found[8]] == [[0], [6], [8]]
        kinds = ValueError, pickle.PicklingError, sexton.JobError, SystemExit, KeyError
        assert all(map(isinstance, found[1:6], kinds)) and isinstance(found[7], sexton.JobError)
        assert found[1].__notes__ == ["In item 1 of the map: work('x')"]
        assert "in <lambda>" in str(found[1].__cause__) and "Picky" in str(found[3].__cause__)
        assert found[7].__notes__ == ["In item 7 of the map: work(<lock>)"]
        found = list(inline.map(int, "1x3", **options))
        assert found[::2] == [1, 3] and found[1].__notes__ == ["In item 1 of the map: int('x')"]


def test_a_crash_fails_its_chunk_and_a_broken_pool_raises(pool):
    results = pool.map(lambda n: n or os._exit(1), [1, 0, 2], chunksize=2, return_exceptions=True)
    assert list(map(type, results)) == [sexton.JobCrashed, sexton.JobCrashed, int]
    with sexton.Pool(1, initializer=lambda: 1 / 0) as broken, pytest.raises(BrokenProcessPool):
        list(broken.map(abs, range(100), chunksize="auto", return_exceptions=True))


def test_a_keyed_chunk_with_a_failure_runs_again_and_auto_keeps_items_single(tmp_path):
    def read(name):
        return [(tmp_path / name).read_text()]

    for name in "abd":
        (tmp_path / name).write_text("old")
    with sexton.Pool(1, state=tmp_path / "state") as pool:
        view = pool.options(key="K")
        found = list(view.map(read, "abcd", chunksize=2, return_exceptions=True))
        assert isinstance(found.pop(2), FileNotFoundError) and found == [["old"]] * 3
        for name in "abcd":
            (tmp_path / name).write_text("new")
        found = list(view.map(read, "abcd", chunksize=2, return_exceptions=True))
        assert found == [["old"], ["old"], ["new"], ["new"]]
        assert list(view.map(abs, range(30), chunksize="auto")) == list(range(30))
        assert list(view.map(abs, range(30))) == list(range(30))
        assert len(pool.jobs()) == 3 + 30


# Automatic chunks


def test_chunks_follow_the_time_and_the_size_of_items(pool, tmp_path):
    def job_of(_):
        return os.environ["SEXTON_JOB"]

    def sizes(jobs):
        return [len(list(group)) for _, group in itertools.groupby(jobs)]

    tiny = sizes(pool.map(job_of, range(20_000), chunksize="auto"))
    assert sum(tiny) == 20_000 and len(tiny) < 1000 and tiny[-1] == 1
    assert max(sizes(pool.map(job_of, [bytes(300_000)] * 40, chunksize="auto"))) <= 3
    for option in ({"timeout": 60}, {"retries": 1}):
        assert max(sizes(pool.options(**option).map(job_of, range(50), chunksize="auto"))) == 1

    def long_in_the_middle(n):
        if n in (500, 501, 502):
            time.sleep(0.21)
        return n, job_of(n)

    numbers, jobs = zip(*pool.map(long_in_the_middle, range(2000), chunksize="auto"), strict=True)
    assert numbers == tuple(range(2000)) and len(set(jobs[500:503])) == 3


def test_automatic_chunks_yield_all_that_comes_before_a_failure(pool):
    results = pool.map(lambda n: 1 // (n - 700), range(2000), chunksize="auto")
    assert len(list(itertools.islice(results, 700))) == 700
    with pytest.raises(ZeroDivisionError) as caught:
        next(results)
    assert caught.value.__notes__ == ["In item 700 of the map: <lambda>(700)"]


def test_bad_values_are_refused(inline):
    for bad in ({"chunksize": "big"}, {"chunksize": 2.5}, {"ordered": "no"}, {"progress": "x"}):
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} is .*, but must be"):
            inline.map(abs, [1], **bad)


# Progress


def test_progress_in_a_pipe_is_plain_and_imports_nothing_for_terminals(here):
    _, stderr = scripts.run("""
        import sys
        with sexton.Pool(1) as pool:
            for size in (1, 3, "auto"):
                items = ["x", *"1" * 99]
                list(pool.map(int, items, chunksize=size, return_exceptions=True, progress=True))
        assert not {"rich", "IPython"} & sys.modules.keys()
    """)
    assert re.fullmatch(r"(int: 100/100  1 failed  [\d,.]+/s  in 0:00:\d\d\n){3}", stderr)


def test_the_bar_stays_below_what_is_printed_and_goes_at_an_error(tmp_path):
    source = """
        import os, sexton, time
        def work(n):
            while n == 0 and not os.path.exists("gate"):
                time.sleep(0.01)
            print(f"worker {n}")
            return 1 / (n - 29)
        with sexton.Pool(2) as pool:
            print("half", end="", flush=True)
            list(pool.map(abs, range(7), progress=True))
            input()
            try:
                for _ in pool.map(work, range(30), progress=True):
                    pass
            except ZeroDivisionError:
                input("stopped")
            try:
                list(pool.map(time.sleep, [600], progress=True, timeout=0.2))
            except TimeoutError:
                print("timed out")
            pool.close(0)
    """
    scripts.write(tmp_path / "main.py", source)
    with tmux.terminal() as terminal:
        terminal.enter(f"cd {tmp_path}; clear; {sys.executable} main.py; echo status $?")
        assert re.match(r"half *\n━+ 7/7 .* in 0:00:\d\d *\n\s*$", terminal.expect("7/7", " in 0:"))
        terminal.enter("")
        *printed, bar = terminal.expect("29/30  1 failed", "left").splitlines()
        assert "29/30" in bar and printed[-2].startswith("worker")
        (tmp_path / "gate").touch()
        terminal.expect("stopped", without="left")
        terminal.enter("")
        terminal.expect("timed out", "status 0", without="0/1")
        history = terminal.screen("-S", "-").splitlines()
        workers = [line for line in history if "worker" in line]
        assert sorted(workers) == sorted(f"worker {n}" for n in range(30))
        assert terminal.ask("scroll_region_lower") == "23"


def test_a_notebook_updates_one_display(tmp_path, temporary):
    script = '''
import pathlib
from jupyter_client import KernelManager
manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
manager.start_kernel()
client, shown = manager.client(), []
client.start_channels()
def take(message):
    assert message["msg_type"] != "stream", message
    if "display_data" in message["msg_type"]:
        shown.append(message)
        if "2/3" in message["content"]["data"]["text/plain"]:
            pathlib.Path("gate").touch()
cell = """
import os, sexton, time
def work(n):
    while n == 0 and not os.path.exists("gate"):
        time.sleep(0.01)
with sexton.Pool(2) as pool:
    list(pool.map(work, range(3), progress=True))
"""
try:
    client.wait_for_ready(60)
    reply = client.execute_interactive(cell, timeout=60, output_hook=take)["content"]
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
assert reply["status"] == "ok", reply
assert [each["msg_type"] for each in shown].count("display_data") == 1
assert len({each["content"]["transient"]["display_id"] for each in shown}) == 1
assert '<progress value="3" max="3">' in shown[-1]["content"]["data"]["text/html"]
'''
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HOME": str(tmp_path)}
    argv = [sys.executable, "-c", script]
    subprocess.run(argv, cwd=tmp_path, env=env, check=True, preexec_fn=cli.reset_signals)
    procs.until(lambda: not procs.below() and not os.listdir(temporary))
