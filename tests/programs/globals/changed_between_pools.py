"""Each round's pool sees the globals as that round changed them, also in place."""

from executor import Pool

weights = [1, 1]
rate = 0


def loss(x):
    return weights[0] * x + weights[1] + rate


for rate in (10, 20):
    weights[0] += rate
    with Pool(1) as pool:
        print(list(pool.map(loss, [1, 2])))
