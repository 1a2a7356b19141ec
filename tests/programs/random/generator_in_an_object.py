"""A generator inside a global object goes on from call to call."""

import random

from executor import Pool


class Market:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.volatility = 0.2

    def move(self):
        return round(self.rng.gauss(0, self.volatility), 5)


market = Market(3)


def price(start):
    return start + market.move()


with Pool(1) as pool:
    print(list(pool.map(price, [100] * 5)))
