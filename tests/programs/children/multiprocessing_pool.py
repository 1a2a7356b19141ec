"""A call maps one of the script's functions over a forked multiprocessing pool."""

import multiprocessing

from executor import Pool

OFFSET = 5


def shift(n):
    return n + OFFSET


def batch(size):
    with multiprocessing.get_context("fork").Pool(2) as inner:
        return inner.map(shift, range(size))


with Pool(1) as pool:
    print(list(pool.map(batch, [2, 3])))
