"""The initializer sends what calls print to a file."""

import sys
from pathlib import Path

from executor import Pool


def start():
    sys.stdout = open("worker.out", "w")


def work(n):
    print("working on", n)


with Pool(1, initializer=start) as pool:
    list(pool.map(work, range(3)))
print(Path("worker.out").read_text().splitlines())
