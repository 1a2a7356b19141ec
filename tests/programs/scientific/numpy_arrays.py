"""Arrays keep their layout, mask and fields, and can be written to on both sides."""

import numpy as np

from executor import Pool

GRID = np.arange(200_000.0).reshape(400, 500)
clip = np.vectorize(lambda x: min(x, 2.0))


def double(array):
    array *= 2
    return array


def row(index):
    return clip(GRID[index, :4]), np.zeros(1, dtype=[("a", "i4"), ("b", "U2")])


with Pool(2) as pool:
    for array in pool.map(double, [GRID, GRID.T, GRID[::7, 1], np.ma.masked_less([1, 5], 2)]):
        array += 1
        print(type(array).__name__, array.shape, array.flags.f_contiguous, array.sum())
    print(pool.submit(row, 0).result())
