"""A module that adds a handler as it is imported writes each record once."""

from pathlib import Path

import importer

from executor import Pool

with Pool(1) as pool:
    list(pool.map(importer.load, ["a", "b"]))
print(Path("importer.log").read_text())
