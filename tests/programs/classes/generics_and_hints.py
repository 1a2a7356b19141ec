"""A call resolves postponed annotations that name the script's classes."""

from __future__ import annotations

import typing
from dataclasses import dataclass

from executor import Pool

T = typing.TypeVar("T")


class Unit:
    pass


@dataclass
class Box(typing.Generic[T]):
    content: T
    unit: Unit | None = None


def pack(n: int) -> Box[int]:
    return Box[int](n)


def hints():
    return str(typing.get_type_hints(Box)), str(typing.get_type_hints(pack))


if __name__ == "__main__":
    with Pool(1) as pool:
        print(pool.submit(pack, 3).result())
        print(pool.submit(hints).result())
