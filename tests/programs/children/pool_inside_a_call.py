"""A call makes a pool of its own for another of the script's functions."""

from executor import Pool


def cell(row, column):
    return row * column


def line(row):
    with Pool(1) as inner:
        return list(inner.map(cell, [row] * 3, range(3)))


if __name__ == "__main__":
    with Pool(1) as pool:
        print(pool.submit(line, 2).result())
