"""Each call of a bound method starts from a copy of its object, within map too."""

from executor import Pool


class Accumulator:
    def __init__(self):
        self.seen = []

    def add(self, n):
        self.seen.append(n)
        return list(self.seen)


accumulator = Accumulator()
with Pool(1) as pool:
    print(list(pool.map(accumulator.add, range(3))), accumulator.seen)
