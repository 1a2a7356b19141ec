"""Several threads submit to one pool."""

from concurrent.futures import ThreadPoolExecutor

from executor import Pool

TABLE = {n: n**3 for n in range(12)}


def lookup(n):
    return TABLE[n]


with Pool(2) as pool, ThreadPoolExecutor(4) as threads:
    pool.submit(lookup, 0).result()
    print(list(threads.map(lambda n: pool.submit(lookup, n).result(), TABLE)))
