"""Warnings that the script ignores, by its own category or by text, stay silent in calls."""

import warnings

from executor import Pool


class SlowWarning(UserWarning):
    pass


warnings.filterwarnings("ignore", category=SlowWarning)
warnings.filterwarnings("ignore", message=".*old format")


def work():
    with warnings.catch_warnings(record=True) as caught:
        warnings.warn("slow path", SlowWarning, stacklevel=1)
        warnings.warn("this is the old format", stacklevel=1)
        warnings.warn("something else", stacklevel=1)
    return [str(each.message) for each in caught]


with Pool(1) as pool:
    print(pool.submit(work).result())
