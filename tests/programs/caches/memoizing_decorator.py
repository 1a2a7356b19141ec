"""A decorator that keeps results in its closure computes each once in a worker."""

import functools

from executor import Pool


def memoize(function):
    results = {}

    @functools.wraps(function)
    def wrapper(n):
        known = n in results
        if not known:
            results[n] = function(n)
        return results[n], known

    return wrapper


@memoize
def cube(n):
    return n**3


with Pool(1) as pool:
    print([pool.submit(cube, n).result() for n in (2, 3, 2, 3)])
