"""A function of a module that the script loaded from a path is submitted."""

import importlib.util
import sys

from executor import Pool

spec = importlib.util.spec_from_file_location("extension", "extensions/triple.py")
extension = importlib.util.module_from_spec(spec)
sys.modules[spec.name] = extension
spec.loader.exec_module(extension)
with Pool(1) as pool:
    result = pool.submit(extension.run, 4).result()
print(result.value, isinstance(result, extension.Result))
