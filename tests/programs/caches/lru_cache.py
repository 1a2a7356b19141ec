"""A function calls one under lru_cache, whose cache lasts from call to call."""

import functools

from executor import Pool


@functools.lru_cache(maxsize=2)
def square(n):
    return n * n


def work(n):
    return square(n), tuple(square.cache_info())


with Pool(1) as pool:
    for n in (3, 3, 4, 5, 3):
        print(pool.submit(work, n).result())
