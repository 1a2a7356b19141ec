"""`run --results`: a row for each input, written when the run ends, however it ends.

The rows wait in a temporary database, as jobs end in any order and may be millions.
"""

import os
import sqlite3
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from sexton.cli.inputs import Item, Plan
from sexton.cli.output import printer
from sexton.cli.output.words import JsonView
from sexton.client import job_table
from sexton.client.run import CommandReport
from sexton.model.groups import decode_params, encode_params

MAX_INPUTS = 10_000_000
MAX_NAMES = 10_000
_NOT_STARTED = dict.fromkeys(job_table.OWN) | {
    "state": "cancelled", "reason": "cancel", "attempts": 0, "results": {},
}  # fmt: skip


class ResultsFile:
    def __init__(self, path: str) -> None:
        """Raises ValueError unless the file can be written. An earlier one stays until `write`."""
        self._shown = repr(path)
        self._path = os.path.realpath(path)
        self._fd = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}.get(path)
        self.is_on_stream = self._fd is not None
        self._partial = f"{self._path}.{os.getpid()}.part"
        if self._fd is None:
            if not path or path.endswith("/") or os.path.isdir(path):
                raise ValueError(f"--results is {path!r}, but must name a file, such as out.csv")
            if os.path.exists(path) and not os.path.isfile(path):
                self._path = self._partial = path  # a pipe or a device
            else:
                self._check_writable()
        self._lock = threading.RLock()
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("CREATE TABLE rows (position INTEGER PRIMARY KEY, params BLOB, end BLOB)")
        self._results: dict[str, tuple[int, int]] = {}  # where each name first appears
        self._params: list[str] = []
        self.problem = ""  # why it is not whole
        self._is_written = False

    def _check_writable(self) -> None:
        try:
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            if os.path.exists(self._path):
                os.close(os.open(self._path, os.O_WRONLY))
            os.close(os.open(self._partial, os.O_WRONLY | os.O_CREAT))
            os.unlink(self._partial)
        except OSError as error:
            raise ValueError(f"cannot write {self._shown}: {error.strerror}") from None

    def follow(self, plan: Plan) -> Plan:
        """Notes every input, now or, from a pipe, as it is read."""
        if (plan.total or 0) > MAX_INPUTS:
            raise ValueError(f"--results takes at most {MAX_INPUTS:,} inputs")
        names = plan.template.names if plan.template else []
        self._params = list(decode_params(encode_params(dict.fromkeys(names, ""))))
        if plan.preview is None:
            return plan._replace(items=map(self._add_input, plan.items))
        for item in plan.preview():
            self._add_input(item)
        return plan

    def _execute(self, statement: str, *values: object) -> None:
        try:
            with self._lock:
                self._db.execute(statement, values)
        except sqlite3.Error as error:
            self.problem = f"cannot keep the rows of {self._shown} in a temporary file: {error}"

    def _add_input(self, item: Item) -> Item:
        params = encode_params(item.params())
        self._execute("INSERT INTO rows VALUES (?, ?, NULL)", item.position, params)
        return item

    def add(self, report: CommandReport) -> None:
        position = report.item.position
        with self._lock:
            for at, name in enumerate(report.row["results"]):
                if name in self._results or len(self._results) < MAX_NAMES:
                    self._results[name] = min(
                        self._results.get(name, (position, at)), (position, at)
                    )
                else:
                    self.problem = f"{self._shown} lacks some results, past {MAX_NAMES:,} names"
        # The file may have been edited since its first reading.
        params, end = encode_params(report.item.params()), msgspec.json.encode(report.row)
        self._execute("REPLACE INTO rows VALUES (?, ?, ?)", position, params, end)

    def _jobs(self) -> Iterator[JsonView]:
        for params, end in self._db.execute("SELECT params, end FROM rows ORDER BY position"):
            row: dict[str, Any] = msgspec.json.decode(end) if end else _NOT_STARTED
            yield row | {"params": decode_params(params)}

    def write(self) -> None:
        """Once, from any thread. A file is replaced whole or not at all."""
        with self._lock:
            if self._is_written:
                return
            self._is_written = True
            names = sorted(self._results, key=self._results.__getitem__)
            try:
                self._write(job_table.pieces(self._jobs(), self._params, names))
            except (OSError, sqlite3.Error) as error:
                self.problem = f"cannot write {self._shown}: {getattr(error, 'strerror', error)}"
                if self._partial != self._path:
                    with suppress(OSError):
                        os.unlink(self._partial)
            self._db.close()

    def _write(self, pieces: Iterator[bytes]) -> None:
        if self._fd is not None:
            printer.copy(pieces, self._fd, None)
            return
        os.makedirs(os.path.dirname(os.path.abspath(self._path)), exist_ok=True)
        with open(self._partial, "wb") as file:
            if self._partial != self._path and os.path.exists(self._path):
                os.chmod(self._partial, stat.S_IMODE(os.stat(self._path).st_mode))
            file.writelines(pieces)
        if self._partial != self._path:
            os.replace(self._partial, self._path)
