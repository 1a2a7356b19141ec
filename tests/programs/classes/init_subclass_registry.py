"""Subclasses that register themselves under a class keyword are found by a call."""

from executor import Pool


class Optimizer:
    registry = {}

    def __init_subclass__(cls, *, name):
        Optimizer.registry[name] = cls


class Sgd(Optimizer, name="sgd"):
    rate = 0.1


class Adam(Optimizer, name="adam"):
    rate = 0.001


def rate(name):
    return Optimizer.registry[name].rate, len(Optimizer.registry)


with Pool(1) as pool:
    print(list(pool.map(rate, ["adam", "sgd"])))
