"""Which jobs of a client's ranges of calls have neither ended nor been given their own handles."""

import re
from bisect import bisect
from collections.abc import Iterator
from typing import Generic, TypeVar

from sexton.protocol.client import Stop

Handle = TypeVar("Handle")

_OPEN = re.compile(b"\x01+")


class OpenRange(Generic[Handle]):
    def __init__(self, first: int, count: int, handle: Handle) -> None:
        self.first, self.handle = first, handle
        self.is_open = bytearray(b"\x01" * count)  # for each job
        self.stops: list[Stop] = []

    def ids(self) -> list[int]:
        return [self.first + at for at, is_open in enumerate(self.is_open) if is_open]


class OpenRanges(Generic[Handle]):
    def __init__(self) -> None:
        self.all: list[OpenRange[Handle]] = []  # in the order of their ids

    def find(self, job: int) -> OpenRange[Handle] | None:
        """The range of this job, which need not be open itself."""
        at = bisect(self.all, job, key=lambda each: each.first)
        found = self.all[at - 1] if at else None
        return found if found and job - found.first < len(found.is_open) else None

    def take(self, job: int, count: int) -> Iterator[tuple[Handle, range]]:
        """Closes these jobs. Yields the places in their range of those that were open."""
        if not (found := self.find(job)):
            return
        is_open, start = found.is_open, job - found.first
        spans = [each.span() for each in _OPEN.finditer(is_open, start, start + count)]
        for first, stop in spans:
            is_open[first:stop] = bytes(stop - first)
        if 1 not in is_open:
            self.all.remove(found)
        for span in spans:
            yield found.handle, range(*span)

    def take_all(self) -> list[tuple[Handle, range]]:
        return [span for each in self.all[:] for span in self.take(each.first, len(each.is_open))]
