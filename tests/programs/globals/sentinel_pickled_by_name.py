"""A sentinel whose __reduce__ gives its name is itself as an argument and as a result."""

from executor import Pool


class Skip:
    def __reduce__(self):
        return "SKIP"


SKIP = Skip()


def halve(n):
    return SKIP if n is SKIP or n % 2 else n // 2


if __name__ == "__main__":
    with Pool(1) as pool:
        print(["skip" if each is SKIP else each for each in pool.map(halve, [4, 3, SKIP])])
