"""A wait that runs out leaves its call running, and a pool that was shut down refuses more."""

import os
import time

from executor import Pool


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.01)
    return "released"


pool = Pool(max_workers=1)
future = pool.submit(wait_for, "go")
queued = [pool.submit(abs, -n) for n in range(8)]
try:
    future.result(timeout=0.05)
except TimeoutError:
    print("not yet", future.done(), queued[-1].cancel())
os.mkdir("go")
pool.shutdown()
print(future.result(), queued[-1].cancelled(), queued[-2].result())
try:
    pool.submit(abs, 1)
except RuntimeError:
    print("refused")
