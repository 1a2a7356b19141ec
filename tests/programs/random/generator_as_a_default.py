"""A generator that is a parameter's default goes on from call to call."""

import random

from executor import Pool


def jitter(delay, rng=random.Random(5)):
    return round(delay * rng.random(), 4)


with Pool(1) as pool:
    print([pool.submit(jitter, 10).result() for _ in range(5)])
