"""Reads the ids and ranges by which users name jobs."""

import re
from collections.abc import Iterable, Iterator

from sexton.model.units import is_id


def _split(words: Iterable[str]) -> list[str]:
    return [part for text in words for part in re.split(r"[,\s]+", text.strip())]


def ranges(words: Iterable[str]) -> list[tuple[int, int]]:
    """Takes 7, 10-20 and 1,3. Raises ValueError."""
    found = []
    for word in _split(words):
        match = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", word)
        if not match:
            raise ValueError(
                f"{word!r} is no job id; give a number, a range such as 10-20, or --group"
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"the range {word} runs backwards; put the smaller id first")
        found.append((first, last))
    return found


def and_groups(words: Iterable[str]) -> Iterator[int | str]:
    """Each id, and each word that must then be a group's name."""
    for word in _split(words):
        if word and not is_id(word):
            yield word
        else:
            ((first, last),) = ranges([word])
            yield from range(first, last + 1)


def one(word: str) -> int:
    found = ranges([word])
    if len(found) > 1 or found[0][0] != found[0][1]:
        raise ValueError(f"{word!r} names several jobs, but one is needed")
    return found[0][0]
