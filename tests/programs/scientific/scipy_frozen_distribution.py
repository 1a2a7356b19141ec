"""A global frozen distribution draws afresh in each call, and obeys numpy's seed."""

import numpy as np
from scipy import stats

from executor import Pool

prior = stats.norm(0, 1)


def draw():
    return float(prior.rvs())


def seeded(seed):
    np.random.seed(seed)
    return round(draw(), 6)


with Pool(1) as pool:
    print(len({pool.submit(draw).result() for _ in range(5)}), list(pool.map(seeded, [1, 2, 1])))
