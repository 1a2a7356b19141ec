"""One worker continues the sequence of the script's seeded generator."""

import random

from executor import Pool

rng = random.Random(42)


def draw(_):
    return rng.randrange(1000)


print(draw(None))
with Pool(1) as pool:
    print([pool.submit(draw, n).result() for n in range(4)])
    print(list(pool.map(draw, range(4))))
print(draw(None))
