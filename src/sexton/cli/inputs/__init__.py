"""Turns the words and flags of `run` and `submit` into a lazy stream of commands.

Whatever can be known beforehand is checked by `plan`, before any job starts. Only a pipe can fail
later. No source is ever held in memory.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count, islice, product
from math import prod
from typing import NamedTuple

from .errors import InputError, show
from .sources import Source
from .template import Item, Template, column_names, script_item

__all__ = ["InputError", "Item", "Plan", "plan"]


class Plan(NamedTuple):
    items: Iterator[Item]
    total: int | None  # None for a pipe
    program: str | None  # argv[0], when every job shares it and no shell is used
    typed: bool = False  # the input comes from a terminal
    once: bool = False  # there is no input


def plan(
    words: Sequence[str],
    *,
    shell: bool,
    table: str | None,
    span: str | None,
    file: str | None,
    null: bool,
) -> Plan:
    """Choose the source and check it. `span` is --range, and `null` is -0."""
    command, *lists = _split(words)
    given = {
        ":::": bool(lists),
        "--range": span is not None,
        "--table": table is not None,
        "--file": file is not None,
        "-0": null,
    }
    chosen = [flag for flag in given if given[flag]]
    if len(chosen) > 1:
        raise InputError(f"{' and '.join(chosen)} are different sources of input; give only one")
    if file is not None:
        if command:
            raise InputError(
                f"--file holds whole commands, but {show(' '.join(command))} was given too; "
                "drop it, or drop --file and send the values to stdin"
            )
        return _from_file(file)
    if not "".join(command).strip():
        raise InputError("no command was given; put one after --, as in: -- gzip {} ::: *.txt")
    if lists:
        return _from_lists(Template(command, shell, width=len(lists), numbered=True), lists)
    if span is not None:
        return _from_range(Template(command, shell), span)
    if table is not None:
        return _from_table(command, shell, table)
    template = Template(command, shell, append=null)
    if template.has_placeholder:
        return _from_stdin(template, null)
    item = template.fill(1, ())
    return Plan(iter([item._replace(tag=item.name)]), 1, template.program, once=True)


def _split(words: Sequence[str]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    for word in words:
        if word == ":::":
            groups.append([])
        else:
            groups[-1].append(word)
    return groups


def _fill(template: Template, rows: Iterable[Sequence[str]]) -> Iterator[Item]:
    return map(template.fill, count(1), rows)


def _from_lists(template: Template, lists: list[list[str]]) -> Plan:
    total = prod(map(len, lists))
    if total:
        # The product may be vast, so try each value once, and then the longest together.
        for index in range(max(map(len, lists))):
            template.fill(1, [values[index % len(values)] for values in lists])
        template.fill(total, [max(values, key=len) for values in lists])
    return Plan(_fill(template, product(*lists)), total, template.program)


def _from_range(template: Template, span: str) -> Plan:
    # Python refuses to convert integers much longer than this.
    match = re.fullmatch(r"(-?[0-9]{1,4000})-(-?[0-9]{1,4000})", span.strip())
    if not match:
        raise InputError(f"--range {show(span)} is not two whole numbers; write it like 1-100")
    ends = match.groups()
    if any(end.startswith("-") for end in ends):
        raise InputError(f"--range {show(span)} has a negative number; start at 0 or above")
    first, last = map(int, ends)
    if first > last:
        raise InputError(f"--range {show(span)} runs backwards; put the smaller number first")
    digits = max(len(end) if end.startswith("0") else 0 for end in ends)
    rows = ((str(number).zfill(digits),) for number in range(first, last + 1))
    return Plan(_fill(template, rows), last - first + 1, template.program)


def _from_stdin(template: Template, null: bool) -> Plan:
    source = Source("-")
    read = source.records if null else source.values
    return _stream(source, lambda: _fill(template, zip(read())), template.program)


def _from_file(path: str) -> Plan:
    source = Source(path)
    return _stream(source, lambda: map(script_item, count(1), source.commands()), None)


def _from_table(command: list[str], shell: bool, path: str) -> Plan:
    from .table import Table  # only a table pays for importing csv

    source = Source(path)
    with source.closing_on_error():
        table = Table(source, *column_names(command))
        template = Template(
            command, shell, width=len(table.columns), numbered=True, column=table.find
        )
    return _stream(source, lambda: _fill(template, table.rows(template.needs)), template.program)


def _stream(source: Source, read: Callable[[], Iterator[Item]], program: str | None) -> Plan:
    """Read a regular file twice, first to check and count it, and a pipe once, on demand."""
    total = None
    if source.regular:
        with source.closing_on_error():
            total = sum(1 for _ in read())

    def items() -> Iterator[Item]:
        try:
            # The bound keeps out lines that the jobs themselves append.
            yield from islice(read(), total)
        finally:
            source.close()

    return Plan(items(), total, program, source.typed)
