"""An empty dict that is a parameter's default serves as a cache."""

from executor import Pool


def resolve(name, _known={}):
    return _known.setdefault(name, len(_known))


with Pool(1) as pool:
    print([pool.submit(resolve, name).result() for name in "abacb"])
