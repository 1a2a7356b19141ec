"""Globals are found from a comprehension, a lambda, an inner class and a generator."""

from executor import Pool

A, B, C, D = 1, 20, 300, 4000


def total():
    class Inner:
        value = C

    def values():
        yield D

    return sum([A for _ in range(1)]) + (lambda: B)() + Inner.value + next(values())


with Pool(1) as pool:
    print(pool.submit(total).result())
