"""A callback submits the next call, and all callbacks have run by the end of shutdown."""

import threading

from executor import Pool

results = []
finished = threading.Event()


def double(n):
    return 2 * n


def proceed(future):
    results.append(future.result())
    if future.result() < 16:
        pool.submit(double, future.result()).add_done_callback(proceed)
    else:
        finished.set()


with Pool(1) as pool:
    pool.submit(double, 1).add_done_callback(proceed)
    finished.wait()
    pool.submit(double, 50).add_done_callback(lambda future: results.append(future.result()))
print(results)
