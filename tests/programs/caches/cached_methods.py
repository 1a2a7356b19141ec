"""Methods under lru_cache and cached_property work on arguments."""

import functools

from executor import Pool


class Polygon:
    def __init__(self, sides):
        self.sides = sides

    @functools.cached_property
    def perimeter(self):
        return sum(self.sides)

    @functools.lru_cache
    def scaled(self, factor):
        return self.perimeter * factor


def measure(polygon):
    return "perimeter" in vars(polygon), polygon.scaled(2)


with Pool(1) as pool:
    measured = Polygon([1, 1, 1, 1])
    print(measured.perimeter, list(pool.map(measure, [Polygon([3, 4, 5]), measured])))
