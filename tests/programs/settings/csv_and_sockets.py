"""The csv module's limit and dialects, and the default socket timeout, hold in calls."""

import csv
import socket

from executor import Pool

csv.field_size_limit(1_000_000)
csv.register_dialect("pipes", delimiter="|")
socket.setdefaulttimeout(12)


def widths(line):
    return [len(field) for field in next(csv.reader([line], "pipes"))]


with Pool(1) as pool:
    print(pool.submit(socket.getdefaulttimeout).result())
    print(pool.submit(widths, "a|" + "b" * 200_000).result())
