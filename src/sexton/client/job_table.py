"""Jobs as CSV: their params, then how they ended, then their results.

A spreadsheet would run a cell that begins with =, +, - or @ as a formula. So such a cell gets an
apostrophe before it, unless it is a number.
"""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from sexton.model.units import printable

OWN = ("id", "state", "reason", "exit_code", "attempts", "wall_time", "cpu_time", "peak_memory")
_FORMULA = re.compile(r"\s*[-=+@\uff0b\uff0d\uff1d\uff20]|[\t\r]")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|-inf")
_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")
_ROWS = 1000


def cell(value: object) -> object:
    if isinstance(value, bool | dict | list):
        value = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, str):
        return value
    is_formula = _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return "'" * bool(is_formula) + _CONTROL.sub(lambda found: printable(found[0]), value)


def header(params: Sequence[str], results: Sequence[str]) -> list[str]:
    """A name that is taken gets `param_` or `result_` before it. Every other stays as it is."""
    taken, wanted = set(OWN), {*params, *results}

    def free(name: str, prefix: str) -> str:
        if name in taken:
            name = prefix + name
            while name in taken or name in wanted:
                name = prefix + name
        taken.add(name)
        return name

    first = [free(name, "param_") for name in params]
    return [*first, *OWN, *(free(name, "result_") for name in results)]


def _row(job: dict[str, Any], params: Sequence[str], results: Sequence[str]) -> list[object]:
    own = [job[name] for name in OWN]
    return [
        *map(cell, map(job["params"].get, params)),
        *[round(each, 6) if type(each) is float else each for each in own],
        *map(cell, map(job["results"].get, results)),
    ]


def pieces(
    jobs: Iterable[dict[str, Any]], params: Sequence[str], results: Sequence[str]
) -> Iterator[bytes]:
    """In UTF-8, some rows at a time."""
    rows = (_row(job, params, results) for job in jobs)
    batch = [list(map(cell, header(params, results)))]
    while batch:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(batch)
        yield text.getvalue().encode()
        batch = list(islice(rows, _ROWS))
