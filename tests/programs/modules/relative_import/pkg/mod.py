"""Under python -m, a function imports from its own package."""

from executor import Pool


def metres(miles):
    from .units import METRES_PER_MILE

    return miles * METRES_PER_MILE, __package__, __spec__.name


if __name__ == "__main__":
    with Pool(1) as pool:
        print(pool.submit(metres, 2).result())
