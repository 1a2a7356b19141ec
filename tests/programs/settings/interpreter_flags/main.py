"""The flags that Python was started with hold in calls."""

import sys
import warnings

from executor import Pool


def flags():
    return sys.flags.optimize, sys.flags.utf8_mode


with Pool(1) as pool:
    print(pool.submit(flags).result(), repr(pool.submit(warnings.warn, "careful").exception()))
