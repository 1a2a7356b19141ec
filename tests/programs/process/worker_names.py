"""multiprocessing gives two workers two names and numbers, and knows that they have a parent."""

import multiprocessing
import os
import time

from executor import Pool


def meet(me, other):
    os.mkdir(me)
    while not os.path.exists(other):
        time.sleep(0.01)
    process = multiprocessing.current_process()
    return process.name, process._identity[-1], multiprocessing.parent_process() is not None


with Pool(2) as pool:
    names, numbers, children = zip(*pool.map(meet, "ab", "ba"), strict=True)
print(len({*names, "MainProcess"}), len(set(numbers)), children)
