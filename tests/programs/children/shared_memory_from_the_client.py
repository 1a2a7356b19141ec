"""Calls fill the client's shared memory, which is still there after the pool."""

from multiprocessing.shared_memory import SharedMemory

from executor import Pool


def fill(name, index):
    view = SharedMemory(name)
    view.buf[index] = index + 1
    view.close()


block = SharedMemory(create=True, size=4)
with Pool(2) as pool:
    list(pool.map(fill, [block.name] * 4, range(4)))
again = SharedMemory(block.name)
print(list(again.buf[:4]))
again.close()
block.close()
block.unlink()
