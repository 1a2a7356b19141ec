"""A global itertools.cycle goes round, and so does a counter's bound __next__."""

import itertools

from executor import Pool

mirrors = itertools.cycle(["north", "south", "east"])
next_id = itertools.count().__next__


def route(request):
    return next_id(), request, next(mirrors)


if __name__ == "__main__":
    with Pool(1) as pool:
        print(list(pool.map(route, "abcde")))
