"""A block of shared memory that a call made is there for the client after later calls."""

from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory

from executor import Pool


def produce():
    block = SharedMemory(create=True, size=4)
    block.buf[:4] = b"data"
    block.close()
    return block.name


resource_tracker.ensure_running()
with Pool(1) as pool:
    name = pool.submit(produce).result()
    pool.submit(abs, 0).result()
    block = SharedMemory(name)
    print(bytes(block.buf[:4]))
    block.close()
    block.unlink()
