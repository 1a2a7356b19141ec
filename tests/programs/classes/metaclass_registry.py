"""A metaclass registers each class once, by an attribute of its body."""

from executor import Pool


class Registered(type):
    formats = {}

    def __init__(cls, name, bases, namespace):
        super().__init__(name, bases, namespace)
        if bases:
            Registered.formats[namespace["suffix"]] = cls


class Reader(metaclass=Registered):
    pass


class Csv(Reader):
    suffix = "csv"


class Json(Reader):
    suffix = "json"


def reader(suffix):
    return Registered.formats[suffix](), sorted(Registered.formats)


with Pool(1) as pool:
    for made, known in pool.map(reader, ["json", "csv"]):
        print(type(made) is Registered.formats[made.suffix], known)
