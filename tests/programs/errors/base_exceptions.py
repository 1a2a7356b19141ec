"""SystemExit and its likes reach the client, and the pool goes on."""

import sys

from executor import Pool


def throw(kind):
    raise kind("raised")


with Pool(1) as pool:
    print(repr(pool.submit(sys.exit, 3).exception()))
    for kind in (KeyboardInterrupt, StopIteration, TimeoutError, MemoryError, GeneratorExit):
        print(repr(pool.submit(throw, kind).exception()))
    print(pool.submit(abs, -1).result())
