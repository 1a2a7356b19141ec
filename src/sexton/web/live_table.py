"""Fills a table from a controller, and keeps it up to date by reading again only what changed.

Not every change has an event: a job may go from waiting to queued. So the table's counts are
compared with the controller's. If they differ, or jobs were forgotten, all is read again.
"""

import math
import time
from typing import Any, NamedTuple

from msgspec import structs

from sexton.client.blocking import Ask, list_rows
from sexton.model.groups import Span
from sexton.protocol import client as cp
from sexton.web.table import JobTable

_EVENTS_A_ROW = 6
_FEW_EVENTS = 10_000


class TableScope(NamedTuple):
    """The inputs of a group or of the whole service, or else exactly these jobs."""

    group: str | None = None
    ids: tuple[Span, ...] | None = None


class LiveTable:
    def __init__(self, ask: Ask, scope: TableScope) -> None:
        self.table = JobTable()
        self._ask = ask
        self._scope = scope
        ids = None if scope.ids is None else list(scope.ids)
        self._selection = cp.Selection(ids, lenient=True, group=scope.group, by_input=ids is None)
        self._upto: int | None = None  # the last event that the table reflects
        self._after = 0  # where the next page of rows begins
        self._pass = 1  # which marks the rows
        self._is_passing = True
        self._read = self._total = 0  # rows of this pass
        self._began = self._revision = None  # of the journal, as `ListChanged` gives them
        self._checked: object = None  # the counts for which all was last read again
        self._counts: tuple[int, dict[str, int]] = -1, {}  # of that version of the table

    def counts(self) -> dict[str, int]:
        if self._counts[0] != self.table.version:
            self._counts = self.table.version, self.table.counts()
        return self._counts[1]

    def update(self, for_s: float = math.inf) -> dict[str, int] | None:
        """Returns how far it has come, if it is not up to date after that time."""
        deadline = time.monotonic() + for_s
        while not self._step():
            if time.monotonic() > deadline:
                return {"read": min(self._read, self._total), "total": self._total}
        return None

    def read_once(self) -> None:
        """Ends even if jobs change faster than they can be read."""
        self._step()
        while self._is_passing:
            self._step()

    def _step(self) -> bool:
        """Returns whether the table is up to date."""
        if self._is_passing and self._upto is not None:
            self._read_page()
            return False
        changed = self._ask(cp.ListChanged(self._scope.group, self._upto))
        counts = {state: count for state, count in changed["counts"].items() if count}
        ids = self._scope.ids
        self._total = sum(last - first + 1 for first, last in ids) if ids else sum(counts.values())
        behind = changed["last"] - (self._upto or 0)
        if changed["began"] != self._began:
            self.table.clear()
        history = changed["began"], changed["revision"]
        is_other, (self._began, self._revision) = history != (self._began, self._revision), history
        is_near = 0 <= behind <= _FEW_EVENTS + _EVENTS_A_ROW * self._read
        if is_other or self._upto is None or not is_near:
            self._begin_pass(changed["last"])
            return False
        self._read_again(changed["jobs"])
        self._upto = changed["upto"]
        if self._upto < changed["last"]:
            return False
        if ids is None and (behind or counts != self.counts()) and self._read_page():
            return False  # a range gains no event until its jobs are made
        if self._checked != (basis := (changed["last"], counts)) and self._differs(counts, behind):
            self._checked = basis
            self._begin_pass(changed["last"])
            return False
        return True

    def _differs(self, counts: dict[str, int], behind: int) -> bool:
        """While events come, the counts are of another moment than the rows."""
        own = self.counts()
        if self._scope.ids is not None:
            return "waiting" in own
        return own.get("waiting", 0) > counts.get("waiting", 0) if behind else own != counts

    def _begin_pass(self, event: int) -> None:
        self._upto, self._after, self._read = event, 0, 0
        self._pass, self._is_passing = self._pass + 1, True

    def _put(self, rows: list[dict[str, Any]]) -> None:
        if self._selection.by_input:
            self.table.put(((r["origin"], r) for r in rows if not r["retried_as"]), self._pass)
        else:
            self.table.put(((row["id"], row) for row in rows), self._pass)

    def _read_page(self) -> bool:
        page = self._ask(cp.ListRows(self._selection, self._after))
        self._put(page["rows"])
        self._after, self._read = page["next"], self._read + len(page["rows"])
        if self._is_passing and not page["rows"]:
            self.table.keep_only(self._pass)
            self._is_passing = False
        return bool(page["rows"])

    def _read_again(self, spans: list[Span]) -> None:
        if ids := self._scope.ids:
            overlaps = ((max(a, c), min(b, d)) for a, b in spans for c, d in ids)
            spans = [(first, last) for first, last in overlaps if first <= last]
        selection = structs.replace(self._selection, ranges=spans, by_input=False)
        for rows in list_rows(self._ask, selection) if spans else ():
            self._put(rows)
