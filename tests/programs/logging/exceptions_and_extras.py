"""A record keeps its traceback, its extra fields and an argument that cannot be pickled."""

import logging
import threading
from pathlib import Path

from executor import Pool

logging.basicConfig(filename="app.log", format="%(sample)s: %(message)s")
log = logging.LoggerAdapter(logging.getLogger("app"), {"sample": "s1"})


class Session:
    def __init__(self):
        self.lock = threading.Lock()

    def __str__(self):
        return "the session"


def work():
    try:
        int("x")
    except ValueError:
        log.exception("failed in %s", Session())


with Pool(1) as pool:
    pool.submit(work).result()
lines = Path("app.log").read_text().splitlines()
print(lines[0], lines[1], lines[-1], sep="\n")
