"""`sexton.multiprocessing.Pool` prints what the standard library's does."""

import itertools
import os
import subprocess
import sys

import pytest
from support import cli, procs

import sexton
from sexton.multiprocessing import Pool

PROGRAM = """
import os, threading, time
from {} import Pool, TimeoutError

def start(value):
    global OFFSET
    OFFSET = value

def add(a, b=0):
    return a + b + OFFSET

def lock():
    return threading.Lock()

def failing():
    yield 1
    raise KeyError("input")

def show(call, *args, **kwargs):
    try:
        print(call(*args, **kwargs))
    except Exception as error:
        text = "" if "Encoding" in type(error).__name__ else error
        print(type(error).__name__, text, "Traceback" in str(error.__cause__) and bool(text))

if __name__ == "__main__":
    show(Pool, 0)
    show(Pool, 1, maxtasksperchild=0)
    show(Pool, 1, initializer=1)
    with Pool(2, start, [100]) as pool:
        show(pool.apply, add, [1], dict(b=2))
        show(pool.map, add, range(30))
        show(pool.map, add, iter([]))
        show(pool.map, int, "1x")
        show(pool.starmap, add, [(1, 2), (3, 4)], 1)
        show(pool.starmap_async(add, [(1, 2)]).get)
        show(lambda: list(pool.imap(add, range(9), 2)))
        show(lambda: sorted(pool.imap_unordered(add, range(9))))
        show(pool.imap, add, [], 0)
        for results in (pool.imap(int, "1x3"), pool.imap(add, failing())):
            for _ in range(3):
                try:
                    print(next(results, "end"))
                except Exception as error:
                    print(repr(error))
        show(pool.apply, lock)
        called = []
        pool.map_async(add, [1], callback=called.append).wait()
        result = pool.apply_async(int, ["x"], error_callback=called.append)
        result.wait()
        print(called, result.ready(), result.successful())
        slow = pool.apply_async(time.sleep, [600])
        show(slow.get, 0.01)
        show(pool.imap(time.sleep, [600]).next, 0.01)
        show(pool.join)
    show(pool.map, add, [1])
    pool = Pool(1, maxtasksperchild=1)
    pids = [pool.apply_async(os.getpid) for _ in range(3)]
    pool.close()
    show(pool.apply, add)
    pool.join()
    print(len(set(each.get(0) for each in pids)))
    Pool(1).apply_async(time.sleep, [600])
"""


def test_the_same_program_prints_the_same(here):
    printed = []
    for module in ("multiprocessing", "sexton.multiprocessing"):
        (here / "main.py").write_text(PROGRAM.format(module))
        done = subprocess.run(
            [sys.executable, "main.py"], capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout.splitlines())
    assert printed[0] == printed[1] and len(printed[0]) == 26
    procs.until(lambda: not procs.below())


def test_on_an_existing_pool_it_ends_only_its_own_tasks(pool):
    other = pool.command("sleep 600; true")  # with its shell, it is two processes
    with Pool(pool=pool, initializer=os.chdir, initargs=["/"]) as tasks:
        assert tasks.apply(os.getcwd) == "/"
        with pytest.raises(sexton.JobCrashed):
            tasks.apply(os._exit, [1])
        numbers = itertools.count()
        endless = tasks.imap(os.system, ("sleep 600" for _ in numbers))
        cli.sleepers(2)
    assert len(procs.running("sleep 600")) == 2 and other.state == "running"
    assert next(numbers) < 300
    with pytest.raises(ValueError, match="terminated"):
        next(endless)
