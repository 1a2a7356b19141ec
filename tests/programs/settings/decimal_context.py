"""The precision, rounding and traps that the top of the script chose hold in calls."""

import decimal
from decimal import Decimal

from executor import Pool

context = decimal.getcontext()
context.prec = 6
context.rounding = decimal.ROUND_HALF_UP
context.traps[decimal.DivisionByZero] = False


def compute():
    return Decimal("0.125").quantize(Decimal("0.01")), Decimal(1) / 7, Decimal(1) / 0


with Pool(1) as pool:
    print(pool.submit(compute).result())
