"""A generator that is a class attribute goes on from call to call."""

import random

from executor import Pool


class Die:
    rng = random.Random(11)

    def __init__(self, sides):
        self.sides = sides

    def roll(self):
        return self.rng.randint(1, self.sides)


if __name__ == "__main__":
    with Pool(1) as pool:
        print([pool.submit(Die(1000).roll).result() for _ in range(6)])
