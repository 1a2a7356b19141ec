"""Counters and defaultdicts from calls are merged in the client."""

import collections
import re
from pathlib import Path

from executor import Pool

STOP_WORDS = frozenset({"the", "a"})


def count(path):
    words = [word for word in re.findall(r"\w+", path.read_text()) if word not in STOP_WORDS]
    initials = collections.defaultdict(list)
    for word in words:
        initials[word[0]].append(word)
    return collections.Counter(words), initials


for index, text in enumerate(["the cat sat", "a cat ran", "the dog sat and sat"]):
    Path(f"{index}.txt").write_text(text)
with Pool(2) as pool:
    counts, initials = zip(*pool.map(count, sorted(Path().glob("*.txt"))), strict=True)
print(sum(counts, collections.Counter()).most_common(2), initials[-1])
