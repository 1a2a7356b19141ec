"""One worker continues the script's Generator and RandomState; an unseeded one never repeats."""

import numpy as np

from executor import Pool

rng = np.random.default_rng(1)
legacy = np.random.RandomState(2)
unseeded = np.random.default_rng()


def draw(_):
    return int(rng.integers(1000)), int(legacy.randint(1000))


def noise():
    return unseeded.random()


with Pool(1) as pool:
    print(list(pool.map(draw, range(4))), len({pool.submit(noise).result() for _ in range(6)}))
