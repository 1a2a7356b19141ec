"""Calls log to the file that the top of the script configured."""

import logging
from pathlib import Path

from executor import Pool

logging.basicConfig(filename="app.log", filemode="w", level=logging.INFO)


def work(n):
    logging.debug("not shown")
    logging.getLogger("app").info("item %d", n)


logging.info("begin")
with Pool(1) as pool:
    list(pool.map(work, range(3)))
logging.info("end")
print(Path("app.log").read_text())
