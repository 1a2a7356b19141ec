"""Jobs as a table that can be searched, sorted and summed up, in a temporary SQLite database.

A controller must not spend its time on that, and a million rows do not fit in a browser. Each param
and result has a column, which holds what it is compared by: a number if it reads as one.
"""

import json
import math
import sqlite3
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import msgspec

from sexton.model.groups import Span, merged
from sexton.web.causes import cause_of
from sexton.web.search import OWN, Search, compared, comparison

Row = dict[str, Any]

MAX_NAMES = 500  # of params and results
MAX_CAUSES = 20
_decode = msgspec.msgpack.Decoder().decode


def _as_text(value: object) -> str:
    """As in the CSV. A browser would round a long integer."""
    if isinstance(value, bool | dict | list):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def as_texts(results: Row) -> dict[str, str]:
    return {name: _as_text(value) for name, value in results.items()}


def as_row(job: Row) -> Row:
    """Completes a row of `ListRows`."""
    job["cause"] = cause_of(job)
    job["results"] = as_texts(job["results"])
    job["used_cpus"] = job["cpu_time"] / job["wall_time"] if job["wall_time"] else None
    return job


class JobTable:
    """For one thread at a time. Raises sqlite3.Error if the disk is full."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self.version = 0
        self.clear()

    def clear(self) -> None:
        self._columns = {key: f'"{key}"' for key in OWN}  # by key, such as `param:lr`
        own = ", ".join(self._columns.values())
        self._db.executescript(
            f"""PRAGMA journal_mode = OFF;
            DROP TABLE IF EXISTS rows;
            CREATE TABLE rows (place INTEGER PRIMARY KEY, mark, words, {own}, row);
            CREATE INDEX failures ON rows (cause) WHERE cause NOTNULL;"""
        )
        self.has_more_names = False
        self.version += 1

    def close(self) -> None:
        self._db.close()

    def names(self, kind: str) -> list[str]:
        """Of the `param`s or the `result`s, in the order in which they first appeared."""
        return [key[len(kind) + 1 :] for key in self._columns if key.startswith(f"{kind}:")]

    def _add_column(self, key: str) -> None:
        if len(self._columns) >= len(OWN) + MAX_NAMES:
            self.has_more_names = True
            return
        self._db.execute(f"ALTER TABLE rows ADD COLUMN c{len(self._columns)}")
        self._columns[key] = f"c{len(self._columns)}"

    def put(self, jobs: Iterable[tuple[int, Row]], mark: int = 0) -> None:
        """Each comes with its place in the order, and replaces the row that was there."""
        records = []
        for place, job in jobs:
            job = as_row(job)
            cells = {f"param:{name}": text for name, text in job["params"].items()}
            cells |= {f"result:{name}": text for name, text in job["results"].items()}
            for key in cells:
                if key not in self._columns:
                    self._add_column(key)
            said = [job[key] for key in ("id", "name", "group", "state", "cause", "node", "error")]
            words = "\n".join(map(str, filter(None, [*said, *cells.values()]))).casefold()
            values = job | {key: compared(text) for key, text in cells.items()}
            records.append((place, words, values, msgspec.msgpack.encode(job)))
        names = ", ".join(self._columns.values())
        with self._db:
            self._db.executemany(
                f"REPLACE INTO rows (place, mark, words, row, {names}) "
                f"VALUES (?, ?, ?, ?{', ?' * len(self._columns)})",
                (
                    (place, mark, words, row, *map(values.get, self._columns))
                    for place, words, values, row in records
                ),
            )
        self.version += bool(records)

    def keep_only(self, mark: int) -> None:
        with self._db:
            self.version += self._db.execute("DELETE FROM rows WHERE mark != ?", (mark,)).rowcount

    def sought_as_text(self, search: Search) -> list[str]:
        return search.sought_as_text(self._columns)

    def _where(self, search: Search) -> tuple[str, list[object]]:
        tests: list[tuple[str, object]] = [("?", True)]
        tests += [("state = ?", search.state)] if search.state else []
        tests += [("cause = ?", search.cause)] if search.cause else []
        tests += [('"group" = ?', search.group)] if search.group else []
        for word in search.words():
            if not (found := comparison(word, self._columns)):
                tests.append(("instr(words, ?)", word.casefold()))
                continue
            key, sign, value = found
            column = self._columns[key]
            if sign in ("=", "!="):
                tests.append((f"{column} IS {'NOT' * (sign != '=')} ?", value))
            else:  # to SQLite, any text is greater than any number
                kind = "=" if isinstance(value, str) else "!="
                tests.append((f"typeof({column}) {kind} 'text' AND {column} {sign} ?", value))
        return " AND ".join(test for test, _ in tests), [value for _, value in tests]

    def _select(self, what: str, search: Search, rest: str = "") -> sqlite3.Cursor:
        where, values = self._where(search)
        return self._db.execute(f"SELECT {what} FROM rows WHERE {where} {rest}", values)

    def counts(self, search: Search | None = None) -> dict[str, int]:
        return dict(self._select("state, count(*)", search or Search(), "GROUP BY state"))

    def rows(self, search: Search, skipped: int = 0, most: int = -1) -> Iterator[Row]:
        """Rows with no value come last, and before them those that have text among numbers."""
        order = "place"
        if column := self._columns.get(search.sort.removeprefix("-")):
            way = "DESC" * search.sort.startswith("-")
            order = f"{column} ISNULL, typeof({column}) = 'text', {column} {way}, place"
        found = self._select("place", search, f"ORDER BY {order} LIMIT {most} OFFSET {skipped}")
        return (self._row_at(place) for (place,) in found)

    def _row_at(self, place: int) -> Row:
        query = "SELECT row FROM rows WHERE place = ?"
        row: Row = _decode(self._db.execute(query, (place,)).fetchone()[0])
        return row

    def sample(self, search: Search, most: int, *, failed: bool | None = None) -> list[Row]:
        """All the rows, or about `most` from all over the table."""
        test = "" if failed is None else f"AND cause {'NOTNULL' if failed else 'ISNULL'}"
        return [self._row_at(place) for (place,) in self._some("place", search, test, most)[0]]

    def _some(self, what: str, search: Search, test: str, most: int) -> tuple[list[Any], int]:
        (total,) = self._select("count(*)", search, test).fetchone()
        # Not each nth row, which would miss whole values of a grid's params.
        scattered = "place % 2147483648 * 2654435761 % 4294967296"
        test += f" AND {scattered} < {math.ceil(2**32 * most / max(total, most, 1))}"
        return self._select(what, search, f"{test} ORDER BY place").fetchall(), total

    def points(self, search: Search, keys: list[str], most: int) -> dict[str, Any]:
        """The id and these columns of the rows that have the first. `top` is its greatest value.

        A param is given as it was written, since 3.10 may be no number.
        """
        first, *others = (self._columns.get(key, "NULL") for key in keys)
        test = f"AND typeof({first}) IN ('integer', 'real') AND abs({first}) < 1e999"
        found, total = self._some(", ".join(["row", "id", first, *others]), search, test, most)
        points = []
        for row, job, amount, *rest in found:
            params = {f"param:{name}": text for name, text in _decode(row)["params"].items()}
            points.append([job, amount, *map(params.get, keys[1:], rest)])
        (top,) = self._select(f"max({first})", search, test).fetchone()
        return {"points": points, "total": total, "top": top}

    def causes(self, group: str | None = None) -> dict[str, Any]:
        """The most common first, each with its latest job and the params that set it apart."""
        whole, test = Search(group=group), "AND cause NOTNULL"
        (total,) = self._select("count(DISTINCT cause)", whole, test).fetchone()
        rest = f"{test} GROUP BY cause ORDER BY 2 DESC, cause LIMIT {MAX_CAUSES}"
        found = self._select("cause, count(*), max(id), place", whole, rest).fetchall()
        varies = cache(self._varies)
        causes = []
        for cause, count, _, place in found:
            job, alike = self._row_at(place), whole._replace(cause=cause)
            shared = {
                name: text
                for name, text in job["params"].items()
                if varies(name, Search(group=job["group"])) and not varies(name, alike)
            }
            memory, timeout = self._select("max(asked_memory), max(timeout)", alike).fetchone()
            most = {"memory": memory, "timeout": timeout}
            causes.append(
                {"cause": cause, "count": count, "job": job, "shared": shared, "most": most}
            )
        return {"causes": causes, "total": total}

    def _varies(self, param: str, search: Search) -> bool:
        column = self._columns.get(f"param:{param}", "NULL")
        (first,) = self._select(column, search, "LIMIT 1").fetchone()
        where, values = self._where(search)
        query = f"SELECT 1 FROM rows WHERE {where} AND {column} IS NOT ? LIMIT 1"
        return self._db.execute(query, [*values, first]).fetchone() is not None

    def failed(self, cause: str | None, last_id: int) -> list[Span]:
        found = self._select("id", Search(cause=cause), f"AND cause NOTNULL AND id <= {last_id}")
        return merged((each, each) for (each,) in found)
