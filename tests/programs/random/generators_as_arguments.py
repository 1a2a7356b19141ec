"""A generator that is an argument arrives in the state that it had, and can come back."""

import random

from executor import Pool


def advance(rng):
    return rng.randrange(1000), rng


with Pool(2) as pool:
    generators = [random.Random(seed) for seed in range(3)]
    for _ in range(3):
        numbers, generators = zip(*pool.map(advance, generators), strict=True)
        print(numbers)
