"""What a user types to narrow a table, and how its values are compared."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from sexton.model import units
from sexton.model.groups import fold

# The keys of every table's columns. A param's is such as `param:lr`, and a result's `result:loss`.
_TEXTS = ("name", "group", "state", "reason", "cause", "node")
OWN = (
    "id", *_TEXTS, "exit_code", "attempts", "wall_time", "cpu_time", "timeout", "peak_memory",
    "asked_memory", "used_cpus", "asked_cpus",
)  # fmt: skip
_HEADS = {"job": "id", "time": "wall_time", "memory": "peak_memory"}
_MAX_DIGITS = 15
_WORD = re.compile(r'(?:[^\s"]|"[^"]*"?)+')
_COMPARISON = re.compile(r"(.+?)(<=|>=|!=|=|<|>)(.*)", re.DOTALL)
_NUMBER = re.compile(r"[-+]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|inf(inity)?)", re.I | re.A)
_SIZE = re.compile(r"([0-9.]+)([kmgt])i?b?")


class Search(NamedTuple):
    text: str = ""  # words that a row must have, and comparisons such as `loss<0.1`
    state: str | None = None
    cause: str | None = None
    sort: str = ""  # a column's key, after a minus to descend
    group: str | None = None

    def words(self) -> list[str]:
        return [each.replace('"', "") for each in _WORD.findall(self.text)]

    def sought_as_text(self, keys: Collection[str]) -> list[str]:
        """The words that look like comparisons, but name none of these columns."""
        return [w for w in self.words() if _COMPARISON.fullmatch(w) and not comparison(w, keys)]


def compared(text: str) -> float | str | None:
    """An integer that a float would round stays text."""
    text = text.strip()
    is_long = len(text) > _MAX_DIGITS and text.lstrip("+-").isdecimal()
    return float(text) if _NUMBER.fullmatch(text) and not is_long else text or None


def comparison(word: str, keys: Collection[str]) -> tuple[str, str, float | str | None] | None:
    """Its column's key, its sign and its value."""
    parts = _COMPARISON.fullmatch(word)
    key = parts and _key_of(parts[1], keys)
    return (key, parts[2], _sought(key, parts[3])) if parts and key else None


def _key_of(name: str, keys: Collection[str]) -> str | None:
    """The user's own names come first."""
    for compare in (str, fold):
        for key in sorted(keys, key=lambda key: key in OWN):
            if compare(name) in (compare(key), compare(key.partition(":")[2])):
                return key
    return _HEADS.get(fold(name))


def _sought(key: str, text: str) -> float | str | None:
    if key in _TEXTS:
        return text or None
    with suppress(ValueError):
        if key in OWN and key.endswith("memory") and (size := _SIZE.fullmatch(text.lower())):
            return float(size[1]) * float(1024 ** " kmgt".index(size[2]))
        if key in OWN and "time" in key:
            return units.seconds(key, text)
    return compared(text)
