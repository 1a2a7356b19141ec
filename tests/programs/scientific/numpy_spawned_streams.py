"""Streams spawned from one seed give the same numbers as arguments and from a global list."""

import numpy as np

from executor import Pool

STREAMS = [np.random.default_rng(seed) for seed in np.random.SeedSequence(5).spawn(4)]


def from_argument(rng):
    return int(rng.integers(10**6))


def from_global(index):
    return int(STREAMS[index].integers(10**6))


if __name__ == "__main__":
    with Pool(2) as pool:
        print(list(pool.map(from_argument, STREAMS)), list(pool.map(from_global, range(4))))
