"""An exception that is returned is a result, and endless recursion is a RecursionError."""

from executor import Pool


def attempt(text):
    try:
        return int(text)
    except ValueError as error:
        return error


def endless(n):
    return endless(n + 1)


with Pool(1) as pool:
    print(list(pool.map(attempt, ["1", "x"])), type(pool.submit(endless, 0).exception()))
