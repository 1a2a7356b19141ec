"""Reads what a request of the page gives in its path and its query."""

import re
from typing import Any

import msgspec
from starlette.requests import Request

from sexton.model.groups import merged
from sexton.model.jobs import Id, State
from sexton.store.state_dir import StateError
from sexton.web.live_table import TableScope
from sexton.web.search import Search

_SPANS = re.compile(r"\d{1,18}(-\d{1,18})?(,\d{1,18}(-\d{1,18})?){0,999}", re.ASCII)
_LONGEST_SEARCH = 500


def given(request: Request, name: str, kind: Any, default: object = None) -> Any:
    """Checked as the controller would check it."""
    value = request.path_params.get(name, request.query_params.get(name) or default)
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise StateError(f"bad {name}: {error}") from None


def number(request: Request, name: str) -> int:
    found: int = given(request, name, Id, 0)
    return found


def scope(request: Request) -> TableScope:
    if not (ids := given(request, "ids", str | None)):
        return TableScope(given(request, "group", str | None))
    if not _SPANS.fullmatch(ids):
        raise StateError("bad ids: give numbers and ranges, such as 3,10-20")
    ends = (each.split("-") for each in ids.split(","))
    return TableScope(ids=tuple(merged((int(each[0]), int(each[-1])) for each in ends)))


def search(request: Request) -> Search:
    text, cause, sort = (given(request, name, str, "") for name in ("q", "cause", "sort"))
    if len(text) > _LONGEST_SEARCH:
        raise StateError(f"a search can have at most {_LONGEST_SEARCH} characters")
    return Search(text, given(request, "state", State | None), cause or None, sort)
