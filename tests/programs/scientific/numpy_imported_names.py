"""Names imported from numpy.random draw afresh, and obey a seed set in the call."""

import numpy as np
from numpy.random import normal, rand

from executor import Pool


def draw():
    return rand()


def seeded(seed):
    np.random.seed(seed)
    return round(normal(), 6)


with Pool(1) as pool:
    print(len({pool.submit(draw).result() for _ in range(6)}), list(pool.map(seeded, [1, 2, 1])))
