"""A global itertools.count numbers a worker's calls."""

import itertools

from executor import Pool

serial = itertools.count(100)


def label(name):
    return f"{name}-{next(serial)}"


with Pool(1) as pool:
    print([pool.submit(label, name).result() for name in "abcd"])
