"""Sentinels that were imported from the standard library keep their identity."""

import dataclasses
import inspect
from dataclasses import MISSING
from inspect import Parameter

from executor import Pool

EMPTY = Parameter.empty


@dataclasses.dataclass
class Options:
    path: str
    depth: int = 2


def required():
    parameters = inspect.signature(Options).parameters.values()
    return (
        [field.name for field in dataclasses.fields(Options) if field.default is MISSING],
        [parameter.name for parameter in parameters if parameter.default is EMPTY],
    )


with Pool(1) as pool:
    print(pool.submit(required).result())
