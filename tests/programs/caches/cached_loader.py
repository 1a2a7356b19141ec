"""A cached loader that two functions use runs once in a worker."""

import functools
from pathlib import Path

from executor import Pool


@functools.cache
def vocabulary():
    with open("loads", "a") as log:
        log.write("x")
    return {"cat": 1, "dog": 2}


def encode(word):
    return vocabulary()[word]


def size():
    return len(vocabulary())


with Pool(1) as pool:
    print(list(pool.map(encode, ["cat", "dog", "cat"])), pool.submit(size).result())
print(Path("loads").read_text())
