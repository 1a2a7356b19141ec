"""The initializer puts its arguments into globals() by name."""

from executor import Pool

limit = [0]


def start(values):
    globals().update(values)


def allowed(n):
    return n < limit[0]


with Pool(1, initializer=start, initargs=({"limit": [5]},)) as pool:
    print(list(pool.map(allowed, [3, 7])))
