"""Reads what a job left in `SEXTON_RESULT`: a JSON object, or `name=value` lines."""

import math
import re
from typing import Any

from sexton.model.jobs import MAX_RESULTS_BYTES, Outcome
from sexton.model.units import printable

Results = dict[str, Any]

# As JSON writes them, so 007 and 1_000 stay text. The exponent of Fortran's 1.5D+03 counts too.
_NUMBER = re.compile(
    r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+|[dD][-+][0-9]+)?"
)
_SPACE = re.compile(r"\s*")
_MAX_DEPTH = 20


def read(outcome: Outcome) -> tuple[Results, str]:
    """The results, or else none and a sentence that says why."""
    problem = outcome.results_error
    if len(outcome.results) > MAX_RESULTS_BYTES:
        problem = f"it is larger than {MAX_RESULTS_BYTES >> 10} KiB"
    elif outcome.results:
        text = outcome.results.decode("utf-8-sig", "backslashreplace")
        try:
            is_json = text.lstrip().startswith(("{", "["))
            return _from_json(text) if is_json else _from_lines(text), ""
        except RecursionError:
            problem = "its JSON is nested too deeply"
        except ValueError as error:
            problem = printable(str(error))
    return {}, problem and f"SEXTON_RESULT was not read: {problem}"


def _from_json(text: str) -> Results:
    """Of several objects, as `>>` leaves them, the later values count."""
    import json  # slow to import, and few jobs need it

    results: Results = {}
    at = 0
    while (at := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        try:
            found, at = json.JSONDecoder().raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is not JSON: {error.msg}") from None
        if not isinstance(found, dict):
            raise ValueError("its JSON is not an object of names and values")
        results |= _plain(found, _MAX_DEPTH)
    return results


def _from_lines(text: str) -> Results:
    results: Results = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        name, equals, value = (part.strip() for part in line.partition("="))
        if name and equals:
            results[name] = _number_or_text(value)
        elif line.strip():
            raise ValueError(f"line {number} is {line[:40]!r}, but must be NAME=VALUE")
    return results


def _number_or_text(text: str) -> Any:
    if len(text) > 100 or not _NUMBER.fullmatch(text):
        return text
    if text.lstrip("+-").isdigit():
        return _plain(int(text), 0)
    number = float(text.lower().replace("d", "e"))
    return number if math.isfinite(number) else text


def _plain(value: Any, depth: int) -> Any:
    """What JSON or a message cannot hold becomes text."""
    if isinstance(value, dict | list) and not depth:
        raise RecursionError
    if isinstance(value, dict):
        return {_plain(name, 0): _plain(each, depth - 1) for name, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, depth - 1) for each in value]
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return str(value) if isinstance(value, int) and not -(2**63) <= value < 2**64 else value
