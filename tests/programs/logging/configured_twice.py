"""A record is written once when the script and the initializer both call basicConfig."""

import logging
from pathlib import Path

from executor import Pool


def configure():
    logging.basicConfig(filename="app.log", level=logging.INFO, format="%(message)s")


def work(n):
    logging.info("item %d", n)


configure()
with Pool(1, initializer=configure) as pool:
    list(pool.map(work, range(2)))
print(Path("app.log").read_text())
