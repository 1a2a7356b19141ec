"""Under python -m, a function uses a global lock, a relative import and the command line."""

import sys
import threading

from executor import Pool

from . import FACTOR

guard = threading.Lock()
OFFSET = int(sys.argv[1])


def work(n):
    with guard:
        return n * FACTOR + OFFSET


if __name__ == "__main__":
    with Pool(1) as pool:
        print(list(pool.map(work, range(3))))
