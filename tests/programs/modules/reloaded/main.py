"""After a module is edited and reloaded, the next pool runs its new code."""

import importlib
from pathlib import Path

import tariff

from executor import Pool

with Pool(1) as pool:
    print(pool.submit(tariff.price).result())
Path("tariff.py").write_text("def price():\n    return 123456\n")
importlib.reload(tariff)
with Pool(1) as pool:
    print(pool.submit(tariff.price).result())
