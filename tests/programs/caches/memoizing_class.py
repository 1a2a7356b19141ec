"""A decorator that is a class keeps its results from call to call."""

from executor import Pool


class Memoized:
    def __init__(self, function):
        self.function, self.results = function, {}

    def __call__(self, n):
        if n not in self.results:
            self.results[n] = self.function(n)
        return self.results[n]


@Memoized
def cube(n):
    return n**3


def work(n):
    return cube(n), len(cube.results)


if __name__ == "__main__":
    with Pool(1) as pool:
        print([pool.submit(work, n).result() for n in (2, 3, 2, 4)])
