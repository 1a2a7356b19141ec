"""A warning that the top of the script makes an error is one in calls."""

import warnings

from executor import Pool

warnings.simplefilter("error", RuntimeWarning)


def solve():
    warnings.warn("did not converge", RuntimeWarning, stacklevel=1)


with Pool(1) as pool:
    print(repr(pool.submit(solve).exception()))
