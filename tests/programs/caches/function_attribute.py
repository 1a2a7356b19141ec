"""A function keeps what it loaded, and a count, in attributes of its own."""

from executor import Pool


def predict(x):
    if not hasattr(predict, "model"):
        predict.model = f"loaded for {x}"
    predict.calls += 1
    return predict.model, predict.calls


predict.calls = 0
with Pool(1) as pool:
    print([pool.submit(predict, x).result() for x in "abc"])
