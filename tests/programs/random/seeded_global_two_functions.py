"""Two functions draw from one generator, one of them through a bound method."""

import random

from executor import Pool

rng = random.Random(7)
pick = rng.choice


def number():
    return rng.randrange(1000)


def letter():
    return pick("abcdefghijklmnopqrstuvwxyz")


if __name__ == "__main__":
    with Pool(1) as pool:
        print([pool.submit(function).result() for function in (number, letter) * 4])
