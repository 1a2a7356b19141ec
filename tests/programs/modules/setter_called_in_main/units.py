import types

_factor = 1.0
settings = types.SimpleNamespace(suffix="")


class Format:
    digits = 3


def use(unit):
    global _factor
    _factor = {"metres": 1.0, "feet": 3.28084}[unit]


def height(metres):
    return f"{metres * _factor:.{Format.digits}f}{settings.suffix}"
