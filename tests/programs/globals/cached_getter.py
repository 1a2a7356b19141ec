"""Calls get what the script's cached getters have returned to it."""

import functools
import types
import uuid

from executor import Pool


@functools.cache
def get_settings():
    return types.SimpleNamespace(level=1)


@functools.cache
def run_id():
    return uuid.uuid4().hex


def f():
    return get_settings().level, run_id()


get_settings().level = 4
mine = run_id()
with Pool(1) as pool:
    level, theirs = pool.submit(f).result()
print(level, theirs == mine)
