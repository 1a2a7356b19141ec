"""A function uses a global lock."""

import threading

from executor import Pool

guard = threading.Lock()


def increment(n):
    with guard:
        return n + 1


if __name__ == "__main__":
    with Pool(2) as pool:
        print(list(pool.map(increment, range(4))))
