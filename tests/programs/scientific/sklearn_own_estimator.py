"""Calls clone, fit and save a global pipeline that has a transformer of the script's."""

import pickle

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline

from executor import Pool


class Power(TransformerMixin, BaseEstimator):
    def __init__(self, degree=1):
        self.degree = degree

    def fit(self, x, y=None):
        return self

    def transform(self, x):
        return x**self.degree


X = np.arange(10.0).reshape(-1, 1)
Y = X.ravel() ** 2
TEMPLATE = make_pipeline(Power(), Ridge())


def fit(degree):
    return pickle.dumps(clone(TEMPLATE).set_params(power__degree=degree).fit(X, Y))


with Pool(1) as pool:
    for model in map(pickle.loads, pool.map(fit, [1, 2])):
        print(type(model[0]) is Power, round(model.score(X, Y), 4))
