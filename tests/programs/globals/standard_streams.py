"""Aliases of sys.stdout and os.environ are the worker's own."""

import os
from os import environ
from sys import stdout

from executor import Pool


def announce(name, out=stdout):
    environ["STAGE"] = name
    print("stage", os.getenv("STAGE"), environ is os.environ, file=out, flush=True)


with Pool(1) as pool:
    for name in ("load", "fit"):
        pool.submit(announce, name).result()
