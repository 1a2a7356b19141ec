"""Each task takes its own from a list of seeded generators, whichever worker runs it."""

import random

from executor import Pool

STREAMS = [random.Random(seed) for seed in range(8)]


def simulate(index):
    return sum(STREAMS[index].randrange(100) for _ in range(10))


if __name__ == "__main__":
    with Pool(3) as pool:
        print(list(pool.map(simulate, range(8))))
