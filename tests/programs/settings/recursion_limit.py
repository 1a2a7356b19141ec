"""A raised recursion limit holds in calls."""

import sys

from executor import Pool

sys.setrecursionlimit(20_000)


def depth(n):
    return 0 if n == 0 else 1 + depth(n - 1)


with Pool(1) as pool:
    print(pool.submit(depth, 10_000).result())
