"""A call loads a pickle of a class that the script defines and the function never names."""

import pickle
from pathlib import Path

from executor import Pool


class Checkpoint:
    def __init__(self, step):
        self.step = step


def step(path):
    return pickle.loads(path.read_bytes()).step


if __name__ == "__main__":
    path = Path("saved.pickle")
    path.write_bytes(pickle.dumps(Checkpoint(40)))
    with Pool(1) as pool:
        print(pool.submit(step, path).result())
