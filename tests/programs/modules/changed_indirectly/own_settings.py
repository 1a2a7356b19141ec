"""The module that the script configures."""

import argparse
import functools
import types

ARGS = argparse.Namespace(k=1)
SECTIONS = {"a": {"k": 1}}
DEFAULTS = {"k": 1}
OVERRIDDEN = {"k": 1}


@functools.cache
def get_settings():
    return types.SimpleNamespace(k=1)


class Config:
    _instance = None

    def __new__(cls):
        if cls._instance is None:
            cls._instance = super().__new__(cls)
            cls._instance.k = 1
        return cls._instance


def work():
    return ARGS.k, SECTIONS["a"]["k"], DEFAULTS["k"], OVERRIDDEN["k"], get_settings().k, Config().k
