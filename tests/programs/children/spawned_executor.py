"""A call maps one of the script's functions over spawned processes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from executor import Pool


class Tile(NamedTuple):
    size: int


def enlarge(tile):
    return Tile(tile.size * 2)


def render():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as inner:
        return list(inner.map(enlarge, [Tile(1), Tile(2)]))


if __name__ == "__main__":
    with Pool(1) as pool:
        print(pool.submit(render).result())
