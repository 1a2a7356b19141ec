"""A decorator counts a worker's calls in a nonlocal variable."""

import functools

from executor import Pool


def numbered(function):
    calls = 0

    @functools.wraps(function)
    def wrapper(*args):
        nonlocal calls
        calls += 1
        return calls, function(*args)

    return wrapper


@numbered
def shout(word):
    return word.upper()


with Pool(1) as pool:
    print([pool.submit(shout, word).result() for word in "abc"])
