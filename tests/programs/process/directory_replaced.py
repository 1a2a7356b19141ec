"""Each round runs in a new directory that has the name of the last one."""

import contextlib
import os
from pathlib import Path

from executor import Pool


def read():
    return Path("input").read_text()


for text in ("first", "second"):
    os.mkdir("run")
    Path("run/input").write_text(text)
    with contextlib.chdir("run"), Pool(1) as pool:
        print(pool.submit(read).result())
    os.rename("run", text)
