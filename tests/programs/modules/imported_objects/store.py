import threading


class Tally:
    def __init__(self):
        self.total = 0

    def add(self):
        self.total += 1


NOTHING = object()
CACHE = {"preset": 0}
guard = threading.Lock()
hits = Tally()


def get(key, default):
    return CACHE.get(key, default)
