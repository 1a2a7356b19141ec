"""One measurement, in a process of its own: `work.py CASE RUNNER` prints one number."""

import os
import subprocess
import sys
import time

WORKERS = 2


def nothing():
    pass


def same(value):
    return value


def open_pool(runner):
    if runner == "sexton":
        from sexton import Pool

        return Pool(WORKERS)
    if runner == "loky":
        from loky import get_reusable_executor

        return get_reusable_executor(WORKERS)
    from concurrent.futures import ProcessPoolExecutor

    return ProcessPoolExecutor(WORKERS)


def warm(pool):
    for job in [pool.submit(time.sleep, 0.3) for _ in range(WORKERS)]:
        job.result()
    return pool


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def calls(runner, count=20_000):
    with warm(open_pool(runner)) as pool:
        return count / timed(
            lambda: [job.result() for job in [pool.submit(nothing) for _ in range(count)]]
        )


def commands(runner, count=2000):
    sexton = os.path.join(os.path.dirname(sys.executable), "sexton")
    argv = {
        "sexton": [sexton, "run", f"-j{WORKERS}", "--", "/bin/true", "{}"],
        "xargs": ["xargs", f"-P{WORKERS}", "-n1", "/bin/true"],
    }[runner]
    lines = "".join(f"{number}\n" for number in range(count))
    return count / timed(lambda: subprocess.run(argv, input=lines, text=True, check=True))


def first_result(runner):
    with open_pool(runner) as pool:
        return pool.submit(same, 1).result()


def start(runner):
    argv = [sys.executable, __file__, "first_result", runner]
    return timed(lambda: subprocess.run(argv, stdout=subprocess.DEVNULL, check=True))


def stay_idle(runner):
    with warm(open_pool(runner)):
        print(flush=True)
        return len(sys.stdin.read())


def memory(runner):
    import psutil

    argv = [sys.executable, __file__, "stay_idle", runner]
    with psutil.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as idle:
        idle.stdout.readline()
        everyone = [idle, *idle.children(recursive=True)]
        total = sum(process.memory_full_info().pss for process in everyone)
        idle.communicate()
    return total / 2**20


def array(runner):
    import numpy

    def touch_both_sides():
        back = pool.submit(increment, data).result()
        back[0] += 1
        assert back[0] == 3 and back.sum() == data.size + 2

    data = numpy.ones(100_000_000 // 8)
    with warm(open_pool(runner)) as pool:
        for job in [pool.submit(increment, numpy.ones(1)) for _ in range(20)]:
            job.result()
        return timed(touch_both_sides)


def fresh(runner):
    if runner == "sexton":
        from sexton import Pool

        pool, count = Pool(WORKERS, max_tasks_per_child=1, preload=["numpy"]), 300
    else:
        from concurrent.futures import ProcessPoolExecutor

        pool, count = ProcessPoolExecutor(WORKERS, max_tasks_per_child=1), 30
    with warm(pool):
        return count / timed(lambda: list(pool.map(norm, range(count))))


def norm(size):
    import numpy

    return float(numpy.linalg.norm(numpy.ones(size)))


def shared(runner, count=1000):
    import numpy

    data = numpy.ones(50_000_000 // 8)
    with warm(open_pool(runner)) as pool:
        return timed(lambda: list(pool.map(len, [pool.share(data)] * count)))


def increment(data):
    data[0] += 1
    return data


if __name__ == "__main__":
    print(globals()[sys.argv[1]](sys.argv[2]))
