"""A pool that is used inside localcontext computes with that precision."""

import decimal

from executor import Pool


def root(n):
    return decimal.Decimal(n).sqrt()


if __name__ == "__main__":
    for digits in (40, 5):
        with decimal.localcontext(prec=digits), Pool(1) as pool:
            print(list(pool.map(root, [2, 3])))
