"""Reads a table as spreadsheets save it: finds the header and the delimiter, then streams rows.

The header alone decides the delimiter, so a pipe is not read ahead. A row that could be read in
two ways is refused with its line, never guessed at.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from itertools import chain, islice, tee
from typing import NamedTuple

from sexton.model.groups import fold

from .sources import InputError, InputSource, Warn, show
from .template import MODIFIERS, column_names

_DELIMITERS = "\t;,"  # the first wins a tie, being the least likely inside a name
_HEADER_WITHIN_ROWS = 100
_SHAPE_ROWS = 20  # so many show whether a table has several columns
_COMMENT_MARKS = ("#", "//")
_SECTION = re.compile(r"\[[^\[\]]+\]")
_MAX_LINE_KIB = 2048
_SHOWN_COLUMNS = 30
_SEPARATOR_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n?', re.IGNORECASE)
_PHRASE = re.compile(r"[^\W\d][\w.-]*( [\w.()%/-]+)+")
_SPACE_AFTER_QUOTE = re.compile(r'" +')


class _Candidate(NamedTuple):
    """A row near the top, which may be the header."""

    cells: list[str]
    delimiter: str
    line: int
    text: list[str]
    after_gap: bool
    below: Iterator[str]


class Table:
    def __init__(
        self,
        source: InputSource,
        command: list[str],
        comment: str | None,
        warn: Warn,
        texts: Sequence[str] = (),
    ) -> None:
        """Braces in `texts` may name columns too, but need not."""
        names, required = column_names(command)
        names += column_names(texts)[0]
        self._source = source
        self._comment = comment
        self._warn = warn
        self._in_section = False
        self._names = set(map(fold, names))
        self._required = set(map(fold, required))
        header = self._find_header()
        self._check_quotes(header.text, header.line, header.delimiter)
        self.columns = header.cells
        while not self.columns[-1]:
            self.columns.pop()
        self._delimiter = header.delimiter
        self._in_section &= len(self.columns) > 1
        if not self._names & _keys(self.columns) and (mark := self._comment_mark(header.text)):
            problem = f"the header is {show(header.text[0].rstrip(), 60)}, which may be a comment"
            warn(str(source.error(header.line, f"{problem}; skip those with --comment {mark!r}")))
        self._header_end = header.line + len(header.text) - 1
        # A pipe cannot be read again, so it goes on from where the header ended.
        self._below = None if source.regular else header.below

    def find(self, name: str, strict: bool) -> int | None:
        """The column of that name, or None. If `strict`, None only for what may be plain text."""
        key = fold(name)
        if not key:
            return None
        keys = list(map(fold, self.columns))
        found = [index for index, column in enumerate(self.columns) if column == name.strip()]
        found = found or [index for index, column in enumerate(keys) if column == key]
        label = show("{" + name + "}")
        if len(found) > 1:
            problem = f"{label} names both column {found[0] + 1} and column {found[1] + 1}"
            remedy = f"rename one, or write {{{found[0] + 1}}}"
            raise self._source.error(self._header_end, f"{problem}; {remedy}")
        if found:
            return found[0]
        is_required = name == name.strip() and not self._required.isdisjoint(_keys([name]))
        if strict and (is_required or _is_misspelt(name, keys)):
            listed = ", ".join(show(column, 40) for column in self.columns[:_SHOWN_COLUMNS])
            more = ", ..." if len(keys) > _SHOWN_COLUMNS else ""
            remedy = f"use one of {listed}{more}"
            raise InputError(f"{label} names no column of {self._source.name}; {remedy}")
        return None

    def rows(self, needs: int) -> Iterator[tuple[list[str], int]]:
        """The rows that hold anything, with their lines. Each must reach column number `needs`."""
        lines = self._below or islice(self._lines(), self._header_end, None)
        self._below = None
        width = len(self.columns)
        line = self._header_end + 1
        has_warned = False
        for cells, text in self._parse(lines, line, self._delimiter):
            if self._in_section and _is_section(cells):
                problem = f"the table ends where the section {show(cells[0])} begins"
                self._warn(str(self._source.error(line, problem)))
                return
            mark = self._comment_mark(text)
            hint = f"; if it is a comment, add --comment {mark!r}" if mark else ""
            self._check_quotes(text, line, self._delimiter)
            if any(cells[width:]):
                problem = f"has more cells than the header's {width}"
                remedy = f"name every column, and quote cells that hold {show(self._delimiter)}"
                raise self._row_error(line, text, f"{problem}; {remedy}{hint}")
            if any(cells):
                if len(cells) < needs:
                    cause = f"has no cell for column {show(self.columns[needs - 1])}"
                    raise self._row_error(line, text, f"{cause}; add one, or remove the row{hint}")
                if mark and not has_warned:
                    problem = "is run as a job, as are rows like it"
                    self._warn(str(self._row_error(line, text, problem + hint)))
                    has_warned = True
                yield cells[:width], line
            line += len(text)

    def _row_error(self, line: int, text: list[str], problem: str) -> InputError:
        return self._source.error(line, f"{show(text[0].rstrip(), 60)} {problem}")

    def _comment_mark(self, text: list[str]) -> str | None:
        """How the row begins, if it looks like a comment and the user has named none."""
        start = text[0].lstrip('" \t') if self._comment is None else ""
        return next((mark for mark in _COMMENT_MARKS if start.startswith(mark)), None)

    def _lines(self) -> Iterator[str]:
        return self._source.lines(limit_kib=_MAX_LINE_KIB)

    def _parse(
        self, lines: Iterable[str], line: int, delimiter: str
    ) -> Iterator[tuple[list[str], list[str]]]:
        """Each row's cells, and the lines that it took. A comment counts as an empty row."""
        text: list[str] = []
        comment = self._comment

        def recorded() -> Iterator[str]:
            for each in lines:
                # Before it is parsed, as a comment need not close its quotes.
                is_comment = comment and not text and each.lstrip(" ").startswith(comment)
                text.append("\n" if is_comment else each)
                yield text[-1]

        try:
            for cells in csv.reader(recorded(), delimiter=delimiter, skipinitialspace=True):
                is_comment = comment and text[0].startswith(f'"{comment}')  # a spreadsheet's
                yield [] if is_comment else [cell.strip() for cell in cells], text
                line += len(text)
                text = []
        except csv.Error:
            problem = f"{show(text[0], 40)} has a cell longer than 128 KiB"
            remedy = "close its quote, or pass the value in a file"
            raise self._source.error(line, f"{problem}; {remedy}") from None

    def _check_quotes(self, text: list[str], line: int, delimiter: str) -> None:
        """Strict parsing refuses space after a quote, and lax parsing lets one swallow rows."""
        if '"' not in text[0]:
            return
        tight = [_SPACE_AFTER_QUOTE.sub('"', each) for each in text]
        try:
            next(csv.reader(tight, delimiter=delimiter, skipinitialspace=True, strict=True))
        except csv.Error:
            problem = "has a quote that is not closed at the end of its cell"
            remedy = 'close it, and write a quote inside a cell as ""'
            raise self._row_error(line, text, f"{problem}; {remedy}") from None

    def _candidates(self) -> Iterator[_Candidate]:
        """The rows that hold anything, each split by the delimiter that suits it best."""
        (lines,) = tee(self._lines(), 1)
        delimiters, line, after_gap = _DELIMITERS, 1, False
        while first := next(copy(lines), ""):
            if declared := _SEPARATOR_LINE.fullmatch(first):
                delimiters = declared[1]
            if declared or not first.strip(delimiters + '" \n'):
                next(lines)
                line, after_gap = line + 1, True
                continue
            splits = {each: next(self._parse(copy(lines), line, each)) for each in delimiters}
            delimiter = max(splits, key=lambda each: self._fit(splits[each][0]))
            if all(len(cells) == 1 for cells, _ in splits.values()):
                delimiter = delimiters[-1]
            cells, text = splits[delimiter]
            for _ in text:
                next(lines)
            if any(cells):
                yield _Candidate(cells, delimiter, line, text, after_gap, copy(lines))
            line, after_gap = line + len(text), not any(cells)

    def _fit(self, cells: list[str]) -> tuple[int, int, int]:
        return len(self._names & _keys(cells)), _filled(cells), len(cells)

    def _find_header(self) -> _Candidate:
        """Tell the header from a title by the names that the command uses, or else by shape."""
        named = self._required or any(map(_PHRASE.fullmatch, self._names))
        rows: list[_Candidate] = []
        candidates = islice(self._candidates(), _HEADER_WITHIN_ROWS)
        top = list(islice(candidates, 1))
        # In a file of sections, such as a sequencer's sample sheet, one is named for the data.
        for row in candidates if top and _is_section(top[0].cells) else ():
            above = top[-1].cells
            is_data = _is_section(above) and above[0].lower().endswith("data]")
            if is_data and not _is_section(row.cells) and self._required <= _keys(row.cells):
                self._in_section = True
                return row
            top.append(row)
        for row in chain(top, candidates):
            if self._is_named_header(row, rows):
                self._in_section = bool(rows) and _is_section(rows[-1].cells)
                return row
            rows.append(row)
            if not named and (_filled(rows[0].cells) > 1 or not self._source.regular):
                return rows[0]
        if not rows:
            raise InputError(f"{self._source.name} is empty; a table begins with its column names")
        for index, row in enumerate(rows):
            if _filled(row.cells) > 1:
                # Otherwise this is a table of one column, with a delimiter in some of its cells.
                below = rows[index + 1 : _SHAPE_ROWS + index * (index >= _SHAPE_ROWS - 1)]
                if below and all(row.delimiter in each.text[0] for each in below):
                    return row
                break
        return rows[0]

    def _is_named_header(self, row: _Candidate, above: list[_Candidate]) -> bool:
        keys = _keys(row.cells)
        if not (self._names & keys and self._required <= keys):
            return False
        # A cell of data may equal a name by chance, but then the row above is no narrower.
        starts = [at for at, each in enumerate(above) if each.after_gap or _is_section(each.cells)]
        if row.after_gap or (above and _is_section(above[-1].cells)):
            return True
        return all(
            _filled(next(self._parse(title.text, title.line, row.delimiter))[0])
            < _filled(row.cells)
            for title in above[max(starts, default=0) :]
        )


def _keys(cells: list[str]) -> set[str]:
    """All that braces may hold to mean one of these columns."""
    return {fold(cell) + modifier for cell in cells if cell for modifier in ("", *MODIFIERS)}


def _is_section(cells: list[str]) -> bool:
    return _filled(cells) == 1 and bool(_SECTION.fullmatch(cells[0]))


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _is_misspelt(name: str, keys: list[str]) -> bool:
    """Several words in braces may be a program, such as awk's, unless they are nearly a column."""
    if not _PHRASE.fullmatch(name):
        return False
    from difflib import get_close_matches

    return bool(get_close_matches(fold(name), keys, cutoff=0.8))
