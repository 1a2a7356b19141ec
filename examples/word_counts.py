"""Sends files to shell commands, and fetches what they write into ./counts.

With `sexton.connect()` in place of `sexton.Pool()`, it runs on nodes that lack these files.
"""

import argparse
import os
import random
from pathlib import Path

import sexton

COUNT = 'mkdir counts; tr -cs A-Za-z "\\n" <"$0" | sort | uniq -c | sort -rn >"counts/$0.txt"'

paths = [Path(module.__file__) for module in (argparse, os, random)]
with sexton.Pool() as pool:
    jobs = [
        pool.options(files=path, fetch="counts/*").command(["sh", "-c", COUNT, path.name])
        for path in paths
    ]
    for path, job in zip(paths, jobs, strict=True):
        job.result()
        counts = Path(f"counts/{path.name}.txt")
        times, word = counts.read_text().split()[:2]
        print(f"{counts}: the commonest word is {word!r}, {times} times")
