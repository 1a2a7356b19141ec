"""An exception group can be split, and a chained exception shows its cause."""

from executor import Pool


class Invalid(ValueError):
    pass


def validate():
    raise ExceptionGroup("two problems", [Invalid("age"), KeyError("name")])


def convert():
    try:
        return {}["unit"]
    except KeyError as error:
        raise Invalid("no unit") from error


with Pool(1) as pool:
    try:
        pool.submit(validate).result()
    except* Invalid as group:
        print(group.exceptions)
    except* KeyError as group:
        print(group.exceptions)
    error = pool.submit(convert).exception()
    print(repr(error), "KeyError: 'unit'" in str(error.__cause__))
