import os

PRECISION = os.environ.get("PRECISION", "single")


def precision():
    return PRECISION
