"""Chooses the rows that a report carries, so that the file stays small enough to mail."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from sexton.client import job_table
from sexton.client.blocking import Ask, list_rows
from sexton.model.groups import merged
from sexton.protocol import client as cp
from sexton.web.search import Search
from sexton.web.table import JobTable, Row, as_row

MAX_ROWS = 20_000
MAX_GROUPS = 100
_MAX_BYTES = 8 << 20
_MAX_TAILS = 500
_MAX_MARKED = 6000
_UNUSED = ("origin", "elapsed", "leftovers")


def _brief(row: Row) -> Row:
    """Times are rounded as in the CSV."""
    kept = {name: value for name, value in row.items() if value is not None and name not in _UNUSED}
    return {name: round(v, 6) if isinstance(v, float) else v for name, v in kept.items()}


def _rows(table: JobTable, most: int) -> list[Row]:
    """Failures come before the rest, and may have up to half of the room."""
    failed = table.sample(Search(), most // 2, failed=True)
    for row in failed[_MAX_TAILS:]:
        row.pop("tail", None)
    rows = failed + table.sample(Search(), most - len(failed), failed=False)
    return list(map(_brief, sorted(rows, key=lambda row: row["origin"])))


def _marked(ask: Ask, ids: Iterable[int]) -> list[Row]:
    selection = cp.Selection(merged((each, each) for each in ids), lenient=True)
    pages = list_rows(ask, selection) if selection.ranges else ()
    rows = [_brief(as_row(row)) for page in pages for row in page]
    for row in rows[_MAX_TAILS:]:
        row.pop("tail", None)
    return rows


def gather(ask: Ask, table: JobTable, groups: list[Row], html: str) -> dict[str, Any]:
    """`others` are jobs that the rest of the report, in `html`, names but that `rows` lacks."""
    most, most_marked = MAX_ROWS, _MAX_MARKED
    named = dict.fromkeys(map(int, re.findall(r'<[^<>]* href="#job/(\d+)"', html)))
    for ids in re.findall(r'<[^<>]* href="#jobs\?ids=([\d,]+)"', html):
        named |= dict.fromkeys(map(int, ids.split(",")))
    while True:
        rows = _rows(table, most)
        have = {row["id"] for row in rows}
        others = _marked(ask, [each for each in named if each not in have][:most_marked])
        if len(msgspec.json.encode([rows, others])) <= _MAX_BYTES or most < 4:
            break
        most, most_marked = min(most, len(rows)) * 2 // 3, most_marked * 2 // 3
    return {
        "rows": rows,
        "others": others,
        "counts": table.counts(),
        "groups": {each["name"]: each for each in groups},
        "causes": {"": table.causes()} | {g["name"]: table.causes(g["name"]) for g in groups},
        "own": job_table.OWN,
    }
