"""Calls run threads and an event loop that use the script's functions and globals."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from executor import Pool

BASE = 100


def fetch(n):
    return BASE + n


async def gather(count):
    return await asyncio.gather(*(asyncio.to_thread(fetch, n) for n in range(count)))


def with_threads(count):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(fetch, range(count)))


def with_asyncio(count):
    return asyncio.run(gather(count))


with Pool(1) as pool:
    print(list(pool.map(with_threads, [2, 3])), list(pool.map(with_asyncio, [2, 3])))
