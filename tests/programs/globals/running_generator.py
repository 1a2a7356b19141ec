"""Calls take one item after another from a global generator, which cannot be pickled."""

from executor import Pool


def fibonacci():
    a, b = 0, 1
    while True:
        yield a
        a, b = b, a + b


numbers = fibonacci()


def take(_):
    return next(numbers)


if __name__ == "__main__":
    with Pool(1) as pool:
        print(list(pool.map(take, range(8))))
