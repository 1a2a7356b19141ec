"""A call saves an object of the script's class, which the client and another call load."""

import pickle
from pathlib import Path

from executor import Pool


class Model:
    def __init__(self, weight):
        self.weight = weight


def train(weight):
    Path("model.pickle").write_bytes(pickle.dumps(Model(weight)))


def load():
    return pickle.loads(Path("model.pickle").read_bytes())


with Pool(1) as pool:
    pool.submit(train, 3).result()
    print(type(load()) is Model, load().weight, pool.submit(load).result().weight)
