"""The script changes a module through aliases, arguments and a cached getter."""

import argparse

import own_settings as s

from executor import Pool


def merge(into, changes):
    into.update(changes)


parser = argparse.ArgumentParser()
parser.add_argument("--k", type=int)
parser.parse_args(["--k", "7"], namespace=s.ARGS)
for section in s.SECTIONS.values():
    section["k"] = 7
defaults = s.DEFAULTS
defaults["k"] = 7
merge(s.OVERRIDDEN, {"k": 7})
s.get_settings().k = 7
s.Config().k = 7

with Pool(1) as pool:
    print(pool.submit(s.work).result())
