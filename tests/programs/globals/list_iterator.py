"""Calls take one item after another from a global iterator over a list."""

from executor import Pool

colours = iter(["red", "green", "blue"])


def take():
    return next(colours, "black")


with Pool(1) as pool:
    print([pool.submit(take).result() for _ in range(5)])
