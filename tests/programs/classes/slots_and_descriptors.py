"""Slots, a validating descriptor and super() work in a call."""

from executor import Pool


class Positive:
    def __set_name__(self, owner, name):
        self.slot = f"_{name}"

    def __get__(self, instance, owner):
        return self if instance is None else getattr(instance, self.slot)

    def __set__(self, instance, value):
        if value <= 0:
            raise ValueError(f"{self.slot} must be positive")
        setattr(instance, self.slot, value)


class Body:
    __slots__ = ("_mass",)
    mass = Positive()

    def __init__(self, mass):
        self.mass = mass


class Ion(Body):
    __slots__ = ("charge",)

    def __init__(self, mass):
        super().__init__(mass)
        self.charge = 1


def misspell(ion):
    ion.chrage = 2


with Pool(1) as pool:
    ion = pool.submit(Ion, 3).result()
    print(ion.mass, ion.charge, repr(pool.submit(Ion, -1).exception()))
    print(type(pool.submit(misspell, ion).exception()))
