"""The lists after a command: `:::` gives values, `::::` files of values, and `+` links two.

Linked lists go in step, and groups of them give their product. The first group is read as jobs
are needed. The others repeat, so they are held in memory.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import product, zip_longest

from .sources import InputError, InputSource, Warn, show

_SEPARATORS = (":::", ":::+", "::::", "::::+")

ValueRow = tuple[str, ...]


def split(words: Sequence[str]) -> tuple[list[str], list[list[str]]]:
    """The command, and the lists, each with its separator first."""
    parts: list[list[str]] = [[]]
    for word in words:
        if word in _SEPARATORS:
            parts.append([])
        parts[-1].append(word)
    return parts[0], parts[1:]


class Lists:
    def __init__(
        self, lists: list[list[str]], null: bool, opener: Callable[[str], InputSource], warn: Warn
    ) -> None:
        self._null = null
        self._warn = warn
        self.width = 0
        groups: list[list[list[str] | InputSource]] = []
        for separator, *words in lists:
            is_files = separator.startswith("::::")
            if is_files and not words:
                raise InputError(f"{separator} names no file; give one, or - for stdin")
            if len(words) == 1 and "\n" in words[0] and not os.path.exists(words[0]):
                warn(f"{show(words[0])} is one value, though GNU parallel makes one of each line")
            for member in map(opener, words) if is_files else [words]:
                if not (groups and separator.endswith("+")):
                    groups.append([])
                groups[-1].append(member)
                self.width += 1
        self._first = groups[0]
        self._others = [list(self._read(group)) for group in groups[1:]]
        self.files = [each for each in self._first if isinstance(each, InputSource)]

    def first_rows(self) -> Iterator[ValueRow]:
        """The rows of the first group. With a pipe among its files, they can be read once."""
        is_empty = True
        for row in self._read(self._first):
            is_empty = False
            yield row
        # A lone empty list of values is what a glob with no match leaves.
        if (is_empty and (self._others or self.files)) or not all(self._others):
            self._warn("a list is empty, so there are no jobs")

    def rows(self) -> Iterator[ValueRow]:
        for row in self.first_rows():
            for rest in product(*self._others):
                yield sum(rest, row)

    def groups(self) -> list[list[ValueRow]]:
        """Reads all, so it is for lists that begin with no file."""
        return [list(self.first_rows()), *self._others]

    def _read(self, group: list[list[str] | InputSource]) -> Iterator[ValueRow]:
        is_linked = len(group) > 1
        columns = [
            self._values(each, is_linked) if isinstance(each, InputSource) else each
            for each in group
        ]
        for row in zip_longest(*columns):
            if None in row:
                extra = next(value for value in row if value is not None)
                left_out = f"{show(extra)} and any values after it"
                self._warn(f"linked lists differ in length, so {left_out} are left out")
                return
            yield row

    def _values(self, source: InputSource, is_linked: bool) -> Iterator[str]:
        """A blank line keeps its place in a linked list, or every later pair would be wrong."""
        if self._null:
            yield from source.records()
            return
        blanks, has_warned = 0, False
        for number, line in enumerate(source.stripped_lines(), 1):
            if not line.strip():
                blanks += 1
                continue
            if "\r" in line and number == 1:
                problem = "a lone CR ends no line; if it should, convert the file, as with mac2unix"
                self._warn(str(source.error(number, problem)))
            if blanks and not has_warned:
                fate = "is an empty value, as the list is linked" if is_linked else "is skipped"
                self._warn(str(source.error(number - blanks, f"a blank line {fate}")))
                has_warned = True
            yield from [""] * blanks if is_linked else ()
            blanks = 0
            yield line
