"""A generator that a global closure holds goes on from call to call."""

import random

from executor import Pool


def sampler(seed):
    rng = random.Random(seed)
    return lambda: rng.randrange(1000)


sample = sampler(9)


def observe(_):
    return sample()


with Pool(1) as pool:
    print(list(pool.map(observe, range(6))))
