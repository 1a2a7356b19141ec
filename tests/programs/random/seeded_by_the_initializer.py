"""The initializer's seed starts the sequence that the calls continue."""

import random
from random import randrange

from executor import Pool


def draw(_):
    return randrange(1000)


with Pool(1, initializer=random.seed, initargs=(99,)) as pool:
    print(list(pool.map(draw, range(6))))
