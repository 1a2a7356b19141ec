"""A worker's cache outlasts changes to globals that the function does not read."""

from executor import Pool

cache = {}


def lookup(key):
    hit = key in cache
    cache[key] = True
    return hit


results = []
with Pool(1) as pool:
    for epoch in range(3):
        results.append((epoch, pool.submit(lookup, "key").result()))
print(results)
