"""Every runner behind one face: a pool with `submit` and `map`, two workers, and its defaults."""

import os
import time
from contextlib import contextmanager

WORKERS = 2
PPE = "ProcessPoolExecutor"
RELEASED = "last release"  # `run.py` puts its source first on the path, and calls it "sexton"


class RayPool:
    def __init__(self, ray):
        self.ray = ray
        self.remotes = {}

    def submit(self, function, *args):
        if function not in self.remotes:
            self.remotes[function] = self.ray.remote(function)
        return RayFuture(self.ray, self.remotes[function].remote(*args))


class RayFuture:
    def __init__(self, ray, reference):
        self.ray, self.reference = ray, reference

    def result(self):
        return self.ray.get(self.reference)

    def kill(self):
        self.ray.cancel(self.reference, force=True)


class JoblibPool:
    def __init__(self, parallel):
        self.parallel = parallel

    def map(self, function, items):
        from joblib import delayed

        return self.parallel(delayed(function)(item) for item in items)


@contextmanager
def ray_cluster():
    if "RAY_USAGE_STATS_ENABLED" not in os.environ:
        raise SystemExit("Ray reaches outward, so it is run only under tests/bin/offline")
    import ray

    quiet = {"include_dashboard": False, "logging_level": "ERROR", "log_to_driver": False}
    ray.init(num_cpus=WORKERS, _node_ip_address="127.0.0.1", **quiet)
    try:
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def open_pool(runner, **settings):
    if runner == "sexton":
        from sexton import Pool

        with Pool(WORKERS, **settings) as pool:
            yield pool
    elif runner == "namespace":
        from sexton import Pool

        with Pool(WORKERS, containment="namespace", **settings) as pool:
            yield pool
    elif runner == "journalled":
        from sexton import Pool

        with state_directory() as state, Pool(WORKERS, state=state) as pool:
            yield pool
    elif runner == "loky":
        from loky import get_reusable_executor

        with get_reusable_executor(WORKERS) as pool:
            yield pool
    elif runner == "joblib":
        from joblib import Parallel

        with Parallel(WORKERS) as parallel:
            yield JoblibPool(parallel)
    elif runner == "multiprocessing":
        from multiprocessing import Pool

        with Pool(WORKERS) as pool:
            yield pool
    elif runner == "pebble":
        from pebble import ProcessPool

        with ProcessPool(WORKERS) as pool:
            pool.submit = lambda function, *args: pool.schedule(function, args)
            yield pool
    elif runner == "Ray":
        with ray_cluster() as ray:
            yield RayPool(ray)
    elif runner == "Dask":
        from distributed import Client

        shape = {"n_workers": WORKERS, "threads_per_worker": 1, "dashboard_address": None}
        with Client(**shape, silence_logs=50) as client:
            yield client.get_executor(pure=False)
    else:
        from concurrent.futures import ProcessPoolExecutor

        with ProcessPoolExecutor(WORKERS, **settings) as pool:
            yield pool


def state_directory():
    """On a disk, as /tmp may be memory, where a sync is free."""
    import tempfile

    return tempfile.TemporaryDirectory(dir="/var/tmp")


def nap(seconds):
    time.sleep(seconds)


def warm(pool, function=nap):
    for job in [pool.submit(function, 0.3) for _ in range(WORKERS)]:
        job.result()
    return pool


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began
