"""A result that cannot be pickled fails its own call only."""

from executor import Pool


def lazy_squares(count):
    return (n * n for n in range(count))


with Pool(1) as pool:
    print("pickle" in str(pool.submit(lazy_squares, 3).exception()), pool.submit(abs, -2).result())
