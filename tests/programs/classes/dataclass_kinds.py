"""Dataclasses of several kinds go to a call and come back as themselves."""

from dataclasses import InitVar, asdict, dataclass, field, replace
from typing import ClassVar

from executor import Pool


@dataclass(frozen=True, order=True, slots=True)
class Point:
    x: int
    y: int = 0


@dataclass(kw_only=True)
class Route:
    unit: ClassVar[str] = "km"
    start: InitVar[Point | None] = None
    stops: list[Point] = field(default_factory=list)

    def __post_init__(self, start):
        if start:
            self.stops.insert(0, start)


def extend(route):
    route.stops.append(replace(max(route.stops), y=9))
    return route, asdict(route), Route()


with Pool(1) as pool:
    route, plain, empty = pool.submit(extend, Route(start=Point(1))).result()
print(route, plain, empty, type(route) is Route, Point(1, 9) in set(route.stops), sep="\n")
