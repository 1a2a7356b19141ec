"""A merge sort whose jobs submit jobs. One that waits for its halves lends its CPU to them."""

import heapq
import random

import sexton


def merge_sort(numbers):
    if len(numbers) <= 50_000:
        return sorted(numbers)
    middle = len(numbers) // 2
    halves = sexton.current_pool().map(merge_sort, [numbers[:middle], numbers[middle:]])
    return list(heapq.merge(*halves))


numbers = [random.random() for _ in range(400_000)]
with sexton.Pool(2) as pool:
    result = pool.submit(merge_sort, numbers).result()
print(f"{len(result):,} numbers are sorted: {result == sorted(numbers)}")
