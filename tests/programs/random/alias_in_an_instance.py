"""An object that keeps one of the random module's functions draws afresh in each call."""

import random
from dataclasses import dataclass

from executor import Pool


@dataclass
class Noise:
    draw: object
    scale: float

    def __call__(self, value):
        return value + self.scale * self.draw()


noise = Noise(random.random, 0.1)


def measure(value):
    return noise(value)


if __name__ == "__main__":
    with Pool(1) as pool:
        print(len(set(pool.map(measure, [1.0] * 6))))
