"""A call adds a handler and lowers a level for a log file of its own."""

import logging
from pathlib import Path

from executor import Pool

logging.basicConfig(filename="all.log", format="%(message)s")
log = logging.getLogger("sample")


def process(name):
    handler = logging.FileHandler(f"{name}.log")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        log.info("processing %s", name)
    finally:
        log.removeHandler(handler)
        handler.close()


with Pool(1) as pool:
    list(pool.map(process, "ab"))
print({path.name: path.read_text() for path in sorted(Path().glob("*.log"))})
