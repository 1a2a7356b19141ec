"""Brings a journal of an earlier format up to date. Only a controller does so, as it starts.

A copy is set aside first. Each step is one transaction, so a crash leaves a whole journal of some
format, and the next start goes on from there.
"""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress

from sexton.journal import format1, schema

# By the format that each starts from. A step must not commit, as `executescript` does.
STEPS: dict[int, Callable[[sqlite3.Connection], object]] = {1: format1.migrate}


def migrate(db: sqlite3.Connection, path: str) -> None:
    found = schema.format_of(db)
    if found < schema.FORMAT:
        _copy(db, f"{path}.format-{found}")
    for old in range(found, schema.FORMAT):
        with schema.transaction(db):
            STEPS[old](db)
            db.execute(f"PRAGMA user_version = {old + 1}")


def _copy(db: sqlite3.Connection, path: str) -> None:
    """Whole or not at all, and on the disk before the journal changes."""
    partial = f"{path}.new"
    try:
        os.close(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        with closing(sqlite3.connect(partial)) as copy:
            copy.execute("PRAGMA locking_mode = EXCLUSIVE")  # as in `schema.connect`
            db.backup(copy)
        os.replace(partial, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
    directory = os.open(os.path.dirname(path), os.O_RDONLY)
    with suppress(OSError):  # not every file system syncs directories
        os.fsync(directory)
    os.close(directory)
