"""A file that the initializer opened is flushed as its worker ends, as after spawn."""

import multiprocessing
from pathlib import Path

from executor import Pool


def start():
    global out
    out = open("rows.txt", "w")


def write(n):
    out.write(f"row {n}\n")


if __name__ == "__main__":
    with Pool(1, mp_context=multiprocessing.get_context("spawn"), initializer=start) as pool:
        list(pool.map(write, range(3)))
    print(Path("rows.txt").read_text().splitlines())
