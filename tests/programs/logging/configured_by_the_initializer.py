"""The initializer gives its worker a log file, in a script that configured none."""

import logging
from pathlib import Path

from executor import Pool


def start():
    logging.basicConfig(filename="worker.log", level=logging.INFO, format="%(message)s")


def work(n):
    logging.info("item %d", n)


with Pool(1, initializer=start) as pool:
    list(pool.map(work, range(3)))
print(Path("worker.log").read_text())
