"""The initializer replaces one global, and makes another that the client never has."""

from executor import Pool

model = None


def load(name):
    global model, labels
    model = f"weights of {name}"
    labels = ["cat", "dog"]


def predict(index):
    return model, labels[index]


with Pool(2, initializer=load, initargs=("small",)) as pool:
    print(list(pool.map(predict, [0, 1, 0])), model)
