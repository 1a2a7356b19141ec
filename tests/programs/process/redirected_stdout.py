"""Calls print into the file that stdout was redirected to when the pool was made."""

import contextlib
from pathlib import Path

from executor import Pool


def show(number):
    print("row", number, flush=True)


with open("out.txt", "w") as out, contextlib.redirect_stdout(out), Pool(1) as pool:
    list(pool.map(show, range(2)))
print(repr(Path("out.txt").read_text()))
