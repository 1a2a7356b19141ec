"""Work for pipelines, warm workers and actors. `pipelines.py WORK RUNNER` prints its figures."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy
import psutil
from peers import WORKERS, open_pool, ray_cluster, timed, warm
from pools import SLOW, rate

import sexton


class Counter:
    count = 0

    def add(self):
        self.count += 1
        return self.count


def increment(value):
    return value + 1


def _actor_figures(call, get, runner):
    get([call()])
    count = 20_000 // SLOW.get(runner, 1)
    many = count / timed(lambda: get([call() for _ in range(count)]))
    return {"rate": many, "latency": timed(lambda: [get([call()]) for _ in range(1000)])}


def actors(runner):
    if runner == "Ray":
        with ray_cluster() as ray:
            counter = ray.remote(Counter).remote()
            return _actor_figures(counter.add.remote, ray.get, runner)
    with sexton.Pool(WORKERS) as pool, pool.actor(Counter) as counter:
        return _actor_figures(counter.add, lambda jobs: [job.result() for job in jobs], runner)


def _chain(pool, first, steps, last):
    """Ray takes the reference that its future wraps."""
    job = pool.submit(*first)
    for function in [increment] * steps + [last]:
        job = pool.submit(function, getattr(job, "reference", job))
    return job.result()


def small_chain(runner, count=10_000):
    with open_pool(runner) as pool:
        warm(pool)
        return {"rate": count / timed(lambda: _chain(pool, [increment, 0], count, increment))}


def large_chain(runner):
    def ones(size):
        return numpy.ones(size)

    def first(array):
        return float(array[0])

    with tempfile.TemporaryDirectory() as directory:
        os.environ["TMPDIR"], tempfile.tempdir = directory, None
        with open_pool(runner) as pool:
            _chain(warm(pool), [ones, 10], 10, first)
            before = psutil.Process().memory_info().rss
            took = timed(lambda: _chain(pool, [ones, 12_500_000], 10, first))
            growth = psutil.Process().memory_info().rss - before
            time.sleep(0.1)
            left = len(list(Path(directory).rglob("*.result")))
    return {"time": took, "growth": growth / (1 << 20), "left": left}


def warm_calls(runner):
    """The devices are offered by number, so it needs no GPU."""
    with sexton.Pool(WORKERS, gpus=WORKERS) as pool:
        view = pool.options(gpus=1, keep_warm=True) if runner == "warm" else pool
        rate(warm(view), 100)
        return {"rate": rate(view, 20_000)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
