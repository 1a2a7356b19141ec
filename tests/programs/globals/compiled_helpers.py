"""A struct, a pattern, a hash that has begun and a read-only mapping are globals."""

import hashlib
import re
import struct
import types

from executor import Pool

HEADER = struct.Struct(">HI")
WORD = re.compile(r"[a-z]+", re.IGNORECASE)
SALTED = hashlib.sha256(b"salt")
KINDS = types.MappingProxyType({"text": 1})


def encode(line):
    digest = SALTED.copy()
    digest.update(line.encode())
    return HEADER.pack(KINDS["text"], len(WORD.findall(line))).hex(), digest.hexdigest()[:8]


if __name__ == "__main__":
    with Pool(2) as pool:
        print(list(pool.map(encode, ["One two", "three"])))
