"""map takes several, uneven, endless and empty iterables, chunks and partials."""

import functools
import itertools
import operator

from executor import Pool


def power(base, exponent=2, *, fn=0, timeout=0):
    return base**exponent + fn + timeout


with Pool(2) as pool:
    print(list(pool.map(power, range(4), itertools.repeat(3))))
    print(list(pool.map(power, (n for n in range(7)), chunksize=3)))
    print(list(pool.map(power, [])), list(pool.map(power, [1, 2, 3], [1, 2], chunksize=10)))
    print(list(pool.map(functools.partial(power, exponent=4), {2: "a", 3: "b"})))
    print(list(pool.map(operator.itemgetter(1), ["ab", "cd"])), list(pool.map(str.upper, "ab")))
    print(pool.submit(power, 2, fn=10, timeout=100).result())
    later = pool.map(power, range(3))
print(list(later))
