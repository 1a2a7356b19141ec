"""A cache has keys that compare by identity, and later calls look them up."""

import functools

from executor import Pool


class Species:
    pass


FOX, HARE = Species(), Species()


@functools.cache
def rates():
    return {FOX: 1, HARE: 2}


def rate(_):
    return rates().get(FOX, 0)


with Pool(1) as pool:
    print(list(pool.map(rate, range(3))))
