"""Seeding the random module in a call governs the names imported from it."""

import random
from random import gauss, shuffle

from executor import Pool


def trial(seed):
    random.seed(seed)
    deck = list(range(8))
    shuffle(deck)
    return deck, round(gauss(0, 1), 6)


with Pool(2) as pool:
    print(*pool.map(trial, [1, 2, 1, 3]), sep="\n")
