"""Objects imported from a module are the module's own, also inside the script's containers."""

import functools

import store
from store import CACHE, NOTHING, guard, hits

from executor import Pool

HANDLERS = {"count": hits.add, "get": functools.partial(store.get, default=NOTHING)}


def visit(key):
    with guard:
        missing = HANDLERS["get"](key) is NOTHING
        CACHE[key] = 1
        HANDLERS["count"]()
    return missing, CACHE is store.CACHE, store.hits.total


with Pool(1) as pool:
    print([pool.submit(visit, key).result() for key in "aba"])
