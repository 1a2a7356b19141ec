"""The initializer chooses the implementation behind a global function's name."""

from executor import Pool


def kernel(n):
    return "plain", n


def fast_kernel(n):
    return "fast", n


def start():
    global kernel
    kernel = fast_kernel


def work(n):
    return kernel(n)


with Pool(1, initializer=start) as pool:
    print(list(pool.map(work, [1, 2])), work(3))
