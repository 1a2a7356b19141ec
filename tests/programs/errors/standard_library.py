"""The standard library's exceptions keep their fields."""

import json
import subprocess

from executor import Pool


def read(path):
    with open(path) as file:
        return file.read()


with Pool(1) as pool:
    error = pool.submit(read, "absent").exception()
    print(type(error), error.errno, error.filename)
    error = pool.submit(json.loads, "[1 2]").exception()
    print(type(error), error.pos)
    error = pool.submit(subprocess.run, ["false"], check=True).exception()
    print(type(error), error.returncode, error.cmd)
    error = pool.submit(bytes.decode, b"a\xff").exception()
    print(type(error), error.start)
    error = pool.submit(compile, "a b", "rule", "eval").exception()
    print(type(error), error.filename, error.lineno)
