"""A module is found on an added path, and reads a variable that was set before its import."""

import os
import sys

from executor import Pool

sys.path.insert(0, "lib")
os.environ["PRECISION"] = "double"

import solver

with Pool(1) as pool:
    print(pool.submit(solver.precision).result())
