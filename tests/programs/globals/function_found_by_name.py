"""A call picks one of the script's functions by name, from globals() and from __main__."""

import sys

from executor import Pool


def step_double(n):
    return 2 * n


def step_negate(n):
    return -n


def from_globals(name, n):
    return globals()[f"step_{name}"](n)


def from_module(name, n):
    return getattr(sys.modules[__name__], f"step_{name}")(n)


if __name__ == "__main__":
    with Pool(1) as pool:
        print(list(pool.map(from_module, ["double", "negate"], [4, 5])))
        print(list(pool.map(from_globals, ["double", "negate"], [4, 5])))
