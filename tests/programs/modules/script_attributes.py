"""A call sees the script's name, file, docstring and arguments."""

import sys
from pathlib import Path

from executor import Pool


def whereabouts():
    return (
        __name__,
        Path(__file__).name,
        __doc__,
        sys.argv,
        Path(sys.modules["__main__"].__file__).name,
    )


with Pool(1) as pool:
    print(pool.submit(whereabouts).result())
