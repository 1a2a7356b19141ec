"""__getstate__ and a reducer given to copyreg decide how arguments and results travel."""

import copyreg
import threading

from executor import Pool


class Index:
    def __init__(self):
        self.lock, self.trips = threading.Lock(), 0

    def __getstate__(self):
        return {"trips": self.trips}

    def __setstate__(self, state):
        self.lock, self.trips = threading.Lock(), state["trips"] + 1


class Handle:
    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()


copyreg.pickle(Handle, lambda handle: (Handle, (handle.name,)))


def use(index, handle):
    return index, Handle(handle.name + "2")


with Pool(1) as pool:
    index, handle = pool.submit(use, Index(), Handle("h")).result()
print(index.trips, handle.name)
