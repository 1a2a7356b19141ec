"""An atexit handler that a call registered has run by the end of shutdown, as after spawn."""

import atexit
import multiprocessing
from pathlib import Path

from executor import Pool


def work():
    atexit.register(Path("cleaned").touch)


if __name__ == "__main__":
    with Pool(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        pool.submit(work).result()
        print(Path("cleaned").exists())
    print(Path("cleaned").exists())
