"""Each call changes its own copy of its arguments, which keep their links to each other."""

from executor import Pool


def extend(items, same, n):
    items.append(n)
    return items, same is items


shared = [0]
with Pool(1) as pool:
    print([pool.submit(extend, shared, shared, n).result() for n in (1, 2)])
    print(list(pool.map(extend, [shared] * 2, [shared] * 2, [3, 4])), shared)
