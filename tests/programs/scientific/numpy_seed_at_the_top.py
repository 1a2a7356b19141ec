"""One worker continues the sequence that np.random.seed began at the top of the script."""

import numpy as np

from executor import Pool

np.random.seed(0)


def draw(_):
    return int(np.random.randint(1000))


with Pool(1) as pool:
    print(list(pool.map(draw, range(5))))
