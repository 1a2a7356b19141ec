"""A call starts a session of its own."""

import os

from executor import Pool


def detach():
    os.setsid()
    return os.getsid(0) == os.getpid()


with Pool(1) as pool:
    print(pool.submit(detach).result(), pool.submit(abs, -1).result())
