"""The routes of a table of jobs: its rows, its failures, its pictures, its CSV, and retries."""

import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from sexton.client import job_table, options
from sexton.model.jobs import Options
from sexton.protocol import client as cp
from sexton.store.state_dir import StateError
from sexton.web import parameters
from sexton.web.live_table import LiveTable, TableScope
from sexton.web.source import PageSource
from sexton.web.table import JobTable

_ROWS = 100
_POINTS = 2000
_KEPT_TABLES = 8
_KEPT_ANSWERS = 20
_READING_S = 0.25  # for each request, or longer if the table is slow to search
_LONGEST_READING_S = 3.0
_RETRY_TIMEOUT_S = 600.0
_FIELDS = {"memory": ("memory", "next_memory"), "timeout": ("timeout_s", "next_timeout_s")}


class _OpenTable:
    def __init__(self, live: LiveTable) -> None:
        self.live = live
        self.lock = threading.Lock()
        self.search_s = 0.0
        self._answers: dict[object, tuple[int, Any]] = {}

    def answer(self, question: object, work: Callable[[JobTable], Any]) -> Any:
        """It is worked out again only if the table has changed."""
        table = self.live.table
        version, answer = self._answers.pop(question, (None, None))
        if version != table.version:
            answer = work(table)
        self._answers[question] = table.version, answer
        if len(self._answers) > _KEPT_ANSWERS:
            del self._answers[next(iter(self._answers))]
        return answer


class TableRoutes:
    """A table is read only while requests for it come, so a page that leaves abandons the work."""

    def __init__(self, source: PageSource) -> None:
        self._source = source
        self._tables: dict[TableScope, _OpenTable] = {}
        self._lock = threading.Lock()

    @contextmanager
    def _table(self, request: Request) -> Iterator[_OpenTable]:
        scope = parameters.scope(request)
        with self._lock:
            found = self._tables.pop(scope, None) or _OpenTable(LiveTable(self._source.read, scope))
            self._tables[scope] = found
            if len(self._tables) > _KEPT_TABLES:
                del self._tables[next(iter(self._tables))]
        try:
            with found.lock:
                yield found
        except sqlite3.Error as error:
            self._tables.pop(scope, None)
            raise StateError(f"cannot keep the table in a temporary file: {error}") from None

    def rows(self, request: Request) -> object:
        search, skipped = parameters.search(request), parameters.number(request, "from")
        with self._table(request) as found:
            reading = found.live.update(min(_READING_S + 3 * found.search_s, _LONGEST_READING_S))
            began, table = time.monotonic(), found.live.table

            def work(table: JobTable) -> dict[str, Any]:
                rows = list(table.rows(search, skipped, _ROWS))
                return {"rows": rows, "matches": sum(table.counts(search).values())}

            page: dict[str, Any] = found.answer((search, skipped), work)
            counts = found.live.counts()
            found.search_s = time.monotonic() - began
            return page | {
                "counts": counts,
                "params": table.names("param"),
                "results": table.names("result"),
                "has_more_names": table.has_more_names,
                "sought_as_text": table.sought_as_text(search),
                "reading": reading,
            }

    def causes(self, request: Request) -> object:
        with self._table(request) as found:
            return found.answer("causes", JobTable.causes)

    def points(self, request: Request) -> object:
        search = parameters.search(request)._replace(sort="")
        keys = request.query_params.getlist("of")
        if not 0 < len(keys) <= 3:
            raise StateError("bad of: name one to three columns")
        with self._table(request) as found:
            return found.answer((search, *keys), lambda table: table.points(search, keys, _POINTS))

    def csv(self, request: Request) -> Response:
        search = parameters.search(request)
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the response closes it)
        try:
            with self._table(request) as found:
                found.live.read_once()
                found.live.update(_LONGEST_READING_S)
                table = found.live.table
                if table.has_more_names:
                    raise StateError("these jobs have too many columns; use `sexton list --csv`")
                names = table.names("param"), table.names("result")
                file.writelines(job_table.pieces(table.rows(search), *names))
            file.seek(0)
        except OSError as error:
            raise StateError(f"cannot keep the table in a temporary file: {error}") from None

        def pieces() -> Iterator[bytes]:
            with file:
                yield from iter(lambda: file.read(1 << 18), b"")

        headers = {"Content-Disposition": "attachment"}
        return StreamingResponse(pieces(), headers=headers, media_type="text/csv")

    def retry(self, request: Request) -> object:
        """Of the failures up to the job `last`, which are those that the user was asked about."""
        wanted = {name: request.query_params.get(name, "").strip() for name in _FIELDS}
        wanted = {name: value for name, value in wanted.items() if value}
        try:
            new = options.combine(Options(), wanted)
        except (TypeError, ValueError) as error:
            raise StateError(str(error)) from None
        if wanted and (why := self._source.ask(cp.Explain(options.largest(new), None))):
            why = f"Each will wait: it {why}."
        else:
            why = ""
        with self._table(request) as found:
            found.live.read_once()
            cause, last = parameters.search(request).cause, parameters.number(request, "last")
            spans = found.live.table.failed(cause, last)
        selection = cp.Selection(spans, ["failed"], lenient=True, preempted=True)
        changed = tuple(field for name in wanted for field in _FIELDS[name])
        query = cp.RetryJobs(selection, new if wanted else None, changed)
        answer = self._source.ask(query, _RETRY_TIMEOUT_S)
        jobs, dependants = answer["jobs"], answer["dependants"]
        return {"jobs": len(jobs), "dependants": len(dependants), "first": jobs[:1], "warning": why}
