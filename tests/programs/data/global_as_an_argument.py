"""A global that is also passed as an argument arrives as a copy."""

from executor import Pool

ROW = [1, 2]


def grow(row):
    row.append(3)
    return row, ROW


with Pool(1) as pool:
    print([pool.submit(grow, ROW).result() for _ in range(2)])
