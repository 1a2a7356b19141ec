"""map gives the results before a failure, and then that exception unchanged."""

from executor import Pool


def invert(n):
    return 1 / n


with Pool(2) as pool:
    try:
        for result in pool.map(invert, [4, 2, 0, 1]):
            print(result)
    except ZeroDivisionError as error:
        print(error, error.args)
