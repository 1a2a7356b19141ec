"""Workers agree on the hash of a string, which partitions records."""

from executor import Pool

KEYS = [f"user{n}" for n in range(40)]


def partition(number):
    return [key for key in KEYS if hash(key) % 4 == number]


with Pool(2) as pool:
    parts = list(pool.map(partition, range(4)))
print(sum(map(len, parts)), len({key for part in parts for key in part}))
