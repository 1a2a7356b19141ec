"""An object that the initializer has used is still the key of another global."""

from executor import Pool


class Node:
    pass


A = Node()
WEIGHT = {A: 1}


def init():
    global start
    start = A


def f():
    return WEIGHT.get(A)


with Pool(1, initializer=init) as pool:
    print(pool.submit(f).result())
