"""Abstract methods, virtual subclasses and protocols hold in a call."""

import abc
from typing import Protocol, runtime_checkable

from executor import Pool


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self): ...


class Square(Shape):
    def area(self):
        return 4


@Shape.register
class Blob:
    pass


@runtime_checkable
class HasArea(Protocol):
    def area(self): ...


def classify(thing):
    return isinstance(thing, Shape), isinstance(thing, HasArea)


def instantiate():
    return Shape()


with Pool(1) as pool:
    print(list(pool.map(classify, [Square(), Blob(), 3])))
    print(type(pool.submit(instantiate).exception()))
