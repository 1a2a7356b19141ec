"""Threads that the initializer made serve every call of its worker."""

from concurrent.futures import ThreadPoolExecutor

from executor import Pool


def start():
    global threads
    threads = ThreadPoolExecutor(2)


def lengths(words):
    return list(threads.map(len, words))


with Pool(1, initializer=start) as pool:
    print(list(pool.map(lengths, [["a", "bb"], ["ccc"]])))
