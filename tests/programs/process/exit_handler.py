"""A multiprocessing finalizer that a worker registered has run by the end of shutdown."""

import multiprocessing.util
from pathlib import Path

from executor import Pool


def start():
    multiprocessing.util.Finalize(None, Path("closed").touch, exitpriority=10)


with Pool(1, initializer=start) as pool:
    print(pool.submit(Path("closed").exists).result())
print(Path("closed").exists())
