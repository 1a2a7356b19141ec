"""A setting of the initializer's wins over the one from the top of the script."""

import decimal
import sys
import warnings

from executor import Pool

decimal.getcontext().prec = 10
sys.setrecursionlimit(2000)
warnings.simplefilter("error")


def start():
    decimal.getcontext().prec = 4
    sys.setrecursionlimit(3000)
    warnings.filterwarnings("ignore", message="rounded")


def third(n):
    warnings.warn("rounded", stacklevel=1)
    return str(decimal.Decimal(n) / 3), sys.getrecursionlimit()


with Pool(1, initializer=start) as pool:
    print([pool.submit(third, n).result() for n in (1, 2)])
