"""Named tuples and typed dicts work as arguments, results and patterns."""

import collections
from typing import NamedTuple, TypedDict

from executor import Pool

Span = collections.namedtuple("Span", "start stop", defaults=[10])


class Read(NamedTuple):
    name: str
    span: Span

    def length(self):
        return self.span.stop - self.span.start


class Row(TypedDict, total=False):
    length: int


def trim(read):
    match read:
        case Read(_, Span(start, _)):
            return read._replace(span=Span(start + 1)), Row(length=read.length())
    return None


with Pool(1) as pool:
    read, row = pool.submit(trim, Read("r1", Span(2, 6))).result()
print(read, row, type(read) is Read, type(read.span) is Span)
