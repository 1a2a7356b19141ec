"""The initializer configures a module of the program's own."""

import state
from state import options

from executor import Pool


def start(name):
    state.name = name
    state.options["verbose"] = True


def describe():
    return state.name, options


with Pool(1, initializer=start, initargs=("worker",)) as pool:
    print([pool.submit(describe).result() for _ in range(2)], describe())
