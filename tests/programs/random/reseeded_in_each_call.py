"""A global generator that each call seeds gives that seed's numbers in any worker."""

import random

from executor import Pool

rng = random.Random()


def replicate(seed):
    rng.seed(seed)
    return rng.sample(range(100), 3)


if __name__ == "__main__":
    with Pool(2) as pool:
        print(list(pool.map(replicate, [1, 2, 3, 1, 2, 3])))
