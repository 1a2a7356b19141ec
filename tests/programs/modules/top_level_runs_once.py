"""The top of a script runs once, with a guard and a cached function too."""

import functools
from pathlib import Path

from executor import Pool

with open("runs", "a") as runs:
    runs.write("x")


@functools.cache
def square(n):
    return n * n


if __name__ == "__main__":
    with Pool(2) as pool:
        print(list(pool.map(square, range(4))))
    print(Path("runs").read_text())
