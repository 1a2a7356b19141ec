"""Values of the standard library's types come back equal and of the same type."""

import array
import collections
import datetime
import fractions
import ipaddress
import pathlib
import uuid

from executor import Pool

VALUES = [
    None,
    ...,
    -0.0,
    2**200,
    1j,
    "\udcff",
    bytearray(b"a"),
    range(3),
    slice(2),
    frozenset({1}),
    array.array("d", [1.5]),
    collections.OrderedDict(b=1, a=2),
    datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC),
    fractions.Fraction(1, 3),
    ipaddress.ip_network("192.0.2.0/24"),
    pathlib.Path("a"),
    uuid.UUID(int=1),
]


def echo(value):
    return value


with Pool(2) as pool:
    print(*map(ascii, pool.map(echo, VALUES)), sep="\n")
