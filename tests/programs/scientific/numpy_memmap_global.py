"""What calls write into a global memmap reaches the file."""

import numpy as np

from executor import Pool

out = np.memmap("out.bin", dtype="int64", mode="w+", shape=(4, 2))


def fill(row):
    out[row] = row + 1
    out.flush()


with Pool(2) as pool:
    list(pool.map(fill, range(4)))
print(out.tolist(), np.fromfile("out.bin", dtype="int64").sum())
