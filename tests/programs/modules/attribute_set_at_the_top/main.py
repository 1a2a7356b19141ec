"""Attributes that the script gave its config module hold in the module's functions."""

import config

from executor import Pool

config.THRESHOLD = 10
config.PATHS["data"] = "elsewhere"
config.extra = "added"


def direct():
    return config.THRESHOLD, config.extra


with Pool(1) as pool:
    print(pool.submit(config.describe).result())
    print(pool.submit(direct).result())
