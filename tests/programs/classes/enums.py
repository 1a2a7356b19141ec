"""Members of enums keep their identity, methods and values both ways."""

import enum

from executor import Pool


class Planet(enum.Enum):
    EARTH = (5.97, 6.37)
    MARS = (0.64, 3.39)

    def __init__(self, mass, radius):
        self.mass, self.radius = mass, radius

    @property
    def gravity(self):
        return round(66.7 * self.mass / self.radius**2, 1)


class Access(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()


class Level(enum.StrEnum):
    LOW = enum.auto()
    MINIMAL = LOW


def describe(planet):
    return (
        planet,
        planet is Planet.MARS,
        planet.gravity,
        Access.READ | Access.WRITE,
        Level["MINIMAL"],
    )


with Pool(2) as pool:
    for planet, *rest in pool.map(describe, Planet):
        print(planet is Planet[planet.name], rest)
