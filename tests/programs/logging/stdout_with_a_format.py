"""Records from calls reach stdout with their function's name, file and line."""

import logging
import sys

from executor import Pool

log = logging.getLogger(__name__)


def work(n):
    log.warning("item %(n)s", {"n": n})


if __name__ == "__main__":
    logging.basicConfig(
        stream=sys.stdout, format="%(name)s %(filename)s:%(lineno)d %(funcName)s %(message)s"
    )
    with Pool(1) as pool:
        list(pool.map(work, range(2)))
