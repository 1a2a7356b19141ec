"""A global SystemRandom, uuid4 and token_hex never repeat."""

import random
from secrets import token_hex
from uuid import uuid4

from executor import Pool

secure = random.SystemRandom()


def identifiers(_):
    return secure.random(), uuid4(), token_hex()


if __name__ == "__main__":
    with Pool(2) as pool:
        print([len(set(column)) for column in zip(*pool.map(identifiers, range(6)), strict=True)])
