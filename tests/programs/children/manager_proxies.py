"""A Manager's dict, list, lock and value are shared as arguments and as a global."""

import multiprocessing

from executor import Pool


def record(n, squares, lock, total):
    squares[n] = n * n
    with lock:
        total.value += n
    seen.append(n)


if __name__ == "__main__":
    with multiprocessing.Manager() as manager:
        seen, squares = manager.list(), manager.dict()
        lock, total = manager.Lock(), manager.Value("i", 0)
        with Pool(2) as pool:
            for future in [pool.submit(record, n, squares, lock, total) for n in range(5)]:
                future.result()
        print(sorted(squares.items()), total.value, sorted(seen))
