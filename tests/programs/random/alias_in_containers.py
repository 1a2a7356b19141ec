"""The random module's functions draw afresh from a partial, a dict, a default and a class."""

import functools
import random

from executor import Pool

roll = functools.partial(random.randrange, 10**15)
DISTRIBUTIONS = {"flat": (random.uniform, (0, 1)), "bell": (random.gauss, (0, 1))}


class Walker:
    step = random.random


def by_partial():
    return roll()


def by_dict():
    function, arguments = DISTRIBUTIONS["bell"]
    return function(*arguments)


def by_default(draw=random.random):
    return draw()


def by_class():
    return Walker.step()


with Pool(1) as pool:
    for function in (by_partial, by_dict, by_default, by_class):
        print(function.__name__, len({pool.submit(function).result() for _ in range(5)}))
