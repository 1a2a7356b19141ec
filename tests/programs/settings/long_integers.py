"""A lifted limit on the digits of an integer holds in calls."""

import math
import sys

from executor import Pool

sys.set_int_max_str_digits(0)


def digits(n):
    return len(str(math.factorial(n)))


with Pool(1) as pool:
    print(pool.submit(digits, 3000).result())
