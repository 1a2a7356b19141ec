"""A call reads the source, signature and docstring of what the script defines."""

import inspect
import os

from executor import Pool


class Model:
    depth = 3


def objective(x: float, *, scale: int = 2) -> float:
    """The value to minimise."""
    return scale * x


def provenance():
    return (
        inspect.getsource(objective),
        inspect.getsource(Model),
        str(inspect.signature(objective)),
        objective.__doc__,
        os.path.basename(inspect.getfile(objective)),
    )


with Pool(1) as pool:
    print(*pool.submit(provenance).result(), sep="\n")
