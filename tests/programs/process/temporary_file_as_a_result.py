"""A temporary file that a call kept is still there after the pool has ended."""

import os
import tempfile
from pathlib import Path

from executor import Pool


def spill(text):
    with tempfile.NamedTemporaryFile("w", delete=False) as file:
        file.write(text)
    return file.name


with Pool(2) as pool:
    paths = list(pool.map(spill, "abc"))
for path in paths:
    print(Path(path).read_text())
    os.remove(path)
