"""A function imported from random gives a new number in each call."""

from random import randint

from executor import Pool


def draw(_):
    return randint(0, 10**15)


if __name__ == "__main__":
    with Pool(1) as pool:
        print(len({pool.submit(draw, n).result() for n in range(6)}))
