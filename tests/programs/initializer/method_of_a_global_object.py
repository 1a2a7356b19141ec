"""The initializer opens a connection inside a global object."""

import sqlite3

from executor import Pool


class Store:
    def __init__(self, path):
        self.path, self.db = path, None

    def open(self):
        self.db = sqlite3.connect(self.path)


store = Store(":memory:")


def start():
    store.open()


def add(a, b):
    return store.db.execute("select ? + ?", [a, b]).fetchone()[0]


with Pool(2, initializer=start) as pool:
    print(list(pool.map(add, [1, 2], [10, 20])))
