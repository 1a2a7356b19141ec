"""A sentinel is itself as a default, a global, a class attribute and a value in a table."""

from executor import Pool

MISSING = object()
SETTINGS = {"colour": MISSING, "size": 4}


class Field:
    default = MISSING


def lookup(key, fallback=MISSING):
    return SETTINGS[key] is MISSING, fallback is MISSING, Field.default is MISSING


with Pool(1) as pool:
    print([pool.submit(lookup, key).result() for key in SETTINGS])
    print(pool.submit(lookup, "size", None).result())
