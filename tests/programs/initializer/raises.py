"""An initializer that raises breaks the pool."""

from concurrent.futures.process import BrokenProcessPool

from executor import Pool


def start():
    raise OSError("no licence")


with Pool(1, initializer=start) as pool:
    try:
        pool.submit(abs, -1).result()
    except BrokenProcessPool:
        print("broken")
