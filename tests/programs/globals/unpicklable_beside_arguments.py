"""A function needs both a lock from the top and a setting made under the guard."""

import threading

from executor import Pool

guard = threading.RLock()
SCALE = 1


def scaled(n):
    with guard:
        return n * SCALE + offset


if __name__ == "__main__":
    SCALE = 10
    offset = 3
    with Pool(1) as pool:
        print(list(pool.map(scaled, range(3))))
