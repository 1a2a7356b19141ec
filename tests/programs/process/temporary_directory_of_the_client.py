"""Calls write into the client's global TemporaryDirectory, which outlasts the workers."""

import os
import tempfile

from executor import Pool

scratch = tempfile.TemporaryDirectory()


def write(n):
    descriptor, path = tempfile.mkstemp(dir=scratch.name)
    with open(descriptor, "w") as file:
        file.write("x" * n)
    return path


with Pool(2) as pool:
    paths = list(pool.map(write, range(4)))
print([os.path.getsize(path) for path in paths])
scratch.cleanup()
