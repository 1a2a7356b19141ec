"""A recursive function under functools.cache is itself submitted."""

from functools import cache

from executor import Pool


@cache
def paths(rows, columns):
    return 1 if 0 in (rows, columns) else paths(rows - 1, columns) + paths(rows, columns - 1)


if __name__ == "__main__":
    with Pool(2) as pool:
        print(list(pool.map(paths, [10, 20, 30], [10, 20, 30])))
