"""An atexit handler from the top of the script runs once, in the client."""

import atexit
import os

from executor import Pool

CLIENT = os.getpid()


@atexit.register
def goodbye():
    print("goodbye from the client:", os.getpid() == CLIENT)


def in_worker():
    return os.getpid() != CLIENT


with Pool(1) as pool:
    print(pool.submit(in_worker).result())
