"""Empty containers of several types collect what a worker's calls put into them."""

import collections

from executor import Pool

seen = set()
recent = collections.deque(maxlen=2)
counts = collections.Counter()
by_length = collections.defaultdict(list)


def note(word):
    seen.add(word)
    recent.append(word)
    counts[word] += 1
    by_length[len(word)].append(word)


def summary():
    return sorted(seen), list(recent), dict(counts), dict(by_length)


with Pool(1) as pool:
    for word in ("a", "bb", "a", "c"):
        pool.submit(note, word).result()
    print(pool.submit(summary).result())
