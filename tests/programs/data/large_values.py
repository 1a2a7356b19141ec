"""A large global, argument and result arrive whole."""

import zlib

from executor import Pool

REFERENCE = bytes(range(256)) * 20_000


def window(start):
    return zlib.crc32(REFERENCE[start : start + 1000])


def reverse(data):
    return data[::-1]


with Pool(2) as pool:
    print([pool.submit(window, start).result() for start in (0, 77, 5_000_001)])
    print(zlib.crc32(pool.submit(reverse, REFERENCE).result()))
