"""numpy's error state and print options hold in calls."""

import numpy as np

from executor import Pool

np.seterr(divide="raise", invalid="ignore")
np.set_printoptions(precision=2, suppress=True)


def invert(values):
    return str(1 / np.sqrt(np.array(values)))


with Pool(1) as pool:
    print(pool.submit(invert, [3.0, -1.0, 1e18]).result())
    print(type(pool.submit(invert, [0.0]).exception()))
