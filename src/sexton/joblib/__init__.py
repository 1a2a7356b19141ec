"""A backend for joblib, and so for scikit-learn. Importing this package registers it.

import sexton.joblib

with joblib.parallel_config(backend="sexton"):  # or backend="sexton", pool=sexton.connect()
    search.fit(X, y)
"""

import joblib

from sexton.joblib import backend
from sexton.joblib.backend import _Backend as _Backend

__all__: list[str] = []

joblib.register_parallel_backend("sexton", _Backend)
backend.install_hooks()
