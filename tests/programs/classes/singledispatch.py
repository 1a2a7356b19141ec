"""A singledispatch function and method choose by the script's own types."""

from functools import singledispatch, singledispatchmethod

from executor import Pool


class Money:
    cents = 250


@singledispatch
def show(value):
    return "something"


@show.register
def _(value: Money):
    return f"${value.cents / 100}"


@show.register
def _(value: list):
    return [show(each) for each in value]


class Sizer:
    @singledispatchmethod
    def size(self, value):
        return 1

    @size.register
    def _(self, value: list):
        return len(value)


def size(value):
    return Sizer().size(value)


with Pool(1) as pool:
    print(list(pool.map(show, [Money(), [Money(), 1], 2])))
    print(list(pool.map(size, [Money(), [1, 2]])))
