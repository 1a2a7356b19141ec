"""Work for pools on one machine. `pools.py WORK RUNNER` prints its figures, as JSON."""

import os
import sys
import time

from peers import PPE, WORKERS, open_pool, state_directory, timed, warm

SEXTON = os.path.join(os.path.dirname(sys.executable), "sexton")
# A rate needs less work to show, and these would take minutes over all of it.
SLOW = {"Ray": 5, "Dask": 25, "GNU parallel": 5}


def nothing():
    pass


def same(value):
    return value


def nap(seconds):
    time.sleep(seconds)


def rate(pool, count, function=nothing):
    return count / timed(
        lambda: [j.result() for j in [pool.submit(function) for _ in range(count)]]
    )


def calls(runner):
    with open_pool(runner) as pool:
        rate(warm(pool, nap), 100)
        many = rate(pool, 20_000 // SLOW.get(runner, 1))
        count = 2000 // SLOW.get(runner, 1)
        one = timed(lambda: [pool.submit(nothing).result() for _ in range(count)]) / count
    return {"rate": many, "latency": one * 1000}


def stored(runner, count=20_000):
    from sexton import Pool

    with state_directory() as state:
        with Pool(WORKERS, state=state) as pool:
            rate(warm(pool), count)
        files = (f"{state}/journal.db", f"{state}/journal.db-wal")
        return {"size": sum(map(os.path.getsize, filter(os.path.exists, files))) / count}


def chain(runner, count=20_000):
    """Until the last one has its id. The pool is busy, so that none of them runs meanwhile."""
    with open_pool("sexton") as pool:
        jobs = [warm(pool).options(cpus=WORKERS).submit(nap, 600)]

        def submit_all():
            for _ in range(count):
                view = pool.options(after=jobs[-1]) if runner == "chained" else pool
                jobs.append(view.submit(nothing))
            return jobs[-1].id

        took = timed(submit_all)
        pool.close()
    return {"rate": count / took}


def map_rate(runner, function, count, **settings):
    """Its workers have started, but have not run this function."""
    with open_pool(runner) as pool:
        list(pool.map(nap, [0.3] * WORKERS))
        return {"rate": count / timed(lambda: sum(pool.map(function, range(count), **settings)))}


def mapped(runner):
    return map_rate(runner, same, 20_000 if runner == PPE else 200_000)


def chunked(runner):
    settings = {"chunksize": "auto"} if runner == "sexton" else {}
    return map_rate(runner, same, 2_000_000, **settings)


def count_primes(start):
    """It takes about 3 ms."""
    first = 100_000 + start % 100
    return sum(all(n % d for d in range(2, int(n**0.5) + 1)) for n in range(first, first + 1500))


def real_task(runner):
    return map_rate(runner, count_primes, 1500)


def cost(runner):
    """The CPU time of a call, by process. Workers are those that have no children."""
    import psutil

    count = 3000 if runner == "one at a time" else 40_000
    with open_pool("sexton" if runner == "one at a time" else runner) as pool:
        warm(pool)
        ours = psutil.Process().children(recursive=True)
        parts = {
            "client": [psutil.Process()],
            "between": [each for each in ours if each.children()],
            "workers": [each for each in ours if not each.children()],
        }

        def spent():
            return {k: sum(sum(each.cpu_times()[:2]) for each in v) for k, v in parts.items()}

        before = spent()
        if runner == "one at a time":
            for _ in range(count):
                pool.submit(nothing).result()
        else:
            rate(pool, count)
        return {name: 1e6 * (used - before[name]) / count for name, used in spent().items()}


def commands(runner):
    import subprocess

    count = 2000 // SLOW.get(runner, 1)
    argv = {
        "sexton": [SEXTON, "run", f"-j{WORKERS}", "--", "/bin/true", "{}"],
        "xargs": ["xargs", f"-P{WORKERS}", "-n1", "/bin/true"],
        "GNU parallel": ["parallel", "--will-cite", f"-j{WORKERS}", "/bin/true"],
    }[runner]
    lines = "".join(f"{number}\n" for number in range(count))
    return {"rate": count / timed(lambda: subprocess.run(argv, input=lines, text=True, check=True))}


def first_result(runner):
    with open_pool(runner) as pool:
        pool.submit(same, 1).result()


def stay_idle(runner):
    with open_pool(runner) as pool:
        warm(pool)
        print(flush=True)
        sys.stdin.read()


def start(runner):
    import subprocess

    import psutil

    argv = [sys.executable, __file__, "first_result", runner]
    took = min(timed(lambda: subprocess.run(argv, check=True)) for _ in range(3))
    argv[2] = "stay_idle"
    with psutil.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as idle:
        idle.stdout.readline()
        total = sum(each.memory_full_info().pss for each in [idle, *idle.children(recursive=True)])
        idle.communicate()
    return {"time": took, "memory": total / 2**20}


def increment(data):
    data = data if data.flags.writeable else data.copy()  # Ray's are read-only
    data[0] += 1
    return data


def array(runner):
    import numpy

    def there_and_back():
        back = increment(pool.submit(increment, data).result())
        assert back[0] == 3 and back.sum() == data.size + 2

    data = numpy.ones(100_000_000 // 8)
    with open_pool(runner) as pool:
        warm(pool, nap)
        for job in [pool.submit(increment, numpy.ones(1)) for _ in range(20)]:
            job.result()
        return {"time": min(timed(there_and_back) for _ in range(7))}


def parent_and_child(path):
    import subprocess

    child = subprocess.Popen(["sleep", "600"])
    with open(path, "w") as file:
        file.write(f"{os.getpid()} {child.pid}")
    child.wait()


def kill(runner):
    import select
    import statistics
    import tempfile

    def once():
        job = pool.submit(parent_and_child, path)
        with open(path) as file:
            handles = [os.pidfd_open(int(pid)) for pid in file.read().split()]
        time.sleep(0.3)
        took = timed(lambda: (job.kill(), [select.select([fd], [], [], 30) for fd in handles]))
        return took * 1000

    with tempfile.TemporaryDirectory() as directory, open_pool(runner) as pool:
        os.mkfifo(path := f"{directory}/pids")
        return {"time": statistics.median(once() for _ in range(5))}


def sleep_for(seconds):
    began = time.monotonic()
    time.sleep(seconds)
    return began, time.monotonic()


def busy(runner):
    """The share of the slots' time inside the function, from the first submit to the last start."""
    import random

    figures, chance = {}, random.Random(1)
    with open_pool(runner) as pool:
        warm(pool)
        for ms in (1, 10):
            even = [ms / 1000] * (WORKERS * 3000 // ms)
            # Pareto with the same mean, cut off at 20 times that.
            heavy = [each * min(chance.paretovariate(1.5) / 3, 20) for each in even]
            for name, lengths in (("even", even), ("heavy", heavy)):
                first, spans = time.monotonic(), list(pool.map(sleep_for, lengths))
                last = max(began for began, _ in spans)
                inside = sum(min(ended, last) - began for began, ended in spans)
                figures[f"{ms} {name}"] = 100 * inside / WORKERS / (last - first)
    return figures


def use_numpy():
    import numpy

    return float(numpy.ones(10).sum())


def fresh(runner):
    preload = {"preload": ["numpy"]} if runner in ("sexton", "namespace") else {}
    with open_pool(runner, max_tasks_per_child=1, **preload) as pool:
        rate(pool, 2, use_numpy)
        return {"rate": rate(pool, 300 if preload else 30, use_numpy)}


def lazy(runner):
    """Memory is the largest growth of any process, from the first tenth to the end."""
    import psutil

    count = {"1,000,000": 1_000_000, "100,000": 100_000}[runner]
    marks = []
    with open_pool("sexton") as pool:
        for done, _ in enumerate(warm(pool).map(same, range(count), buffersize=1000), 1):
            if done % (count // 10) == 0:
                everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
                marks.append((time.perf_counter(), [each.memory_info().rss for each in everyone]))
    growth = max(after - before for before, after in zip(marks[0][1], marks[-1][1], strict=True))
    return {"rate": count * 0.3 / (marks[-1][0] - marks[-4][0]), "growth": growth / 2**20}


if __name__ == "__main__" and (figures := globals()[sys.argv[1]](sys.argv[2])):
    import json

    print(json.dumps(figures))
