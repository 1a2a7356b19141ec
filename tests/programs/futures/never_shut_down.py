"""Calls of a pool that is never shut down finish before the program does."""

from executor import Pool


def announce(n):
    print("finished", n, flush=True)


pool = Pool(1)
for n in range(3):
    pool.submit(announce, n)
