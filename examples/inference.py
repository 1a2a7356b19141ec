"""Labels batches on warm workers, each of which loads the model once and keeps its device.

The pool offers two GPUs whether the machine has any or not, as this small model needs none.
"""

import os
import pickle
import tempfile
from pathlib import Path

import numpy
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier

import sexton

model = None


def load_model(path):
    global model
    model = pickle.loads(path.read_bytes())


def infer(batch):
    return model.predict(batch), os.getpid()


images, digits = load_digits(return_X_y=True)
with tempfile.TemporaryDirectory() as directory, sexton.Pool(2, gpus=2) as pool:
    path = Path(directory, "model.pickle")
    path.write_bytes(pickle.dumps(RidgeClassifier().fit(images[:1000], digits[:1000])))

    gpu = pool.options(gpus=1, initializer=load_model, initargs=[path], keep_warm=True)
    labels, pids = zip(*gpu.map(infer, numpy.array_split(images[1000:], 40)), strict=True)

right = (numpy.concatenate(labels) == digits[1000:]).mean()
print(f"40 batches on {len(set(pids))} workers; {right:.0%} of the labels are right")
