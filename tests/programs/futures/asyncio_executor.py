"""An event loop runs calls in the pool, and waits for them in several ways."""

import asyncio

from executor import Pool


def square(n):
    return n * n


async def main():
    loop = asyncio.get_running_loop()
    with Pool(2) as pool:
        print(await asyncio.gather(*(loop.run_in_executor(pool, square, n) for n in range(4))))
        done, _ = await asyncio.wait([asyncio.wrap_future(pool.submit(square, 5))])
        print([future.result() for future in done])


asyncio.run(main())
