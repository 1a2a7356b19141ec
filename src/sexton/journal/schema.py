"""The journal's file: its format, and the checks that it is whole.

SQLite takes a file that was cut to nothing for a new one, and silently drops a damaged tail of its
log. So the number of the last commit is also written beside it, and every record has a checksum.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any
from zlib import crc32

import msgspec

from sexton.journal.interface import JournalError

FORMAT = 2
_APPLICATION = 0x53585430
# A larger file is not read whole at the start, which would take as long as its history.
_CHECKED_BYTES = 16 << 20
_SMALLEST_PAGE = 512
_ROWS = 32

# What format 2 added.
NEW_COLUMNS = (
    "group_name TEXT", "position INTEGER", "params BLOB", "origin INTEGER", "function INTEGER",
)  # fmt: skip
NEW_TABLES = {
    "groups": "(name TEXT PRIMARY KEY, first_origin INTEGER, is_live INTEGER, record BLOB)",
    "positions": "(name TEXT, position INTEGER, origin INTEGER, PRIMARY KEY (name, position))",
    "ranges": "(id INTEGER PRIMARY KEY, record BLOB NOT NULL)",
    "outputs": "(job INTEGER, number INTEGER, record BLOB NOT NULL, PRIMARY KEY (job, number))",
    "functions": "(id INTEGER PRIMARY KEY, record BLOB NOT NULL)",
    "call_ranges": """(
        id INTEGER PRIMARY KEY, count INTEGER, owner INTEGER, serial INTEGER, serial_step INTEGER,
        name TEXT, context INTEGER, position INTEGER, spec BLOB NOT NULL)""",
    "range_parts": """(
        id INTEGER PRIMARY KEY, count INTEGER, group_name TEXT, position INTEGER, state TEXT,
        record BLOB)""",
    "event_blocks": "(last_seq INTEGER PRIMARY KEY, seq INTEGER, time REAL, record BLOB NOT NULL)",
    "job_blocks": "(job INTEGER, block INTEGER, PRIMARY KEY (job, block)) WITHOUT ROWID",
    "range_blocks": """(
        job INTEGER, count INTEGER, block INTEGER, PRIMARY KEY (job, count, block)
        ) WITHOUT ROWID""",
}
NEW_INDEXES = (
    "CREATE INDEX live_parts ON range_parts (id) WHERE state IS NULL",
    "CREATE INDEX retries ON jobs (origin) WHERE origin IS NOT NULL",
    "CREATE INDEX live_groups ON groups (is_live) WHERE is_live",
    "CREATE INDEX groups_in_order ON groups (first_origin, name)",
)

_SCHEMA = f"""
BEGIN;
CREATE TABLE counters (name TEXT PRIMARY KEY, value INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE contexts (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    state TEXT,  -- NULL until it is final
    name TEXT NOT NULL,
    key TEXT,
    owner INTEGER NOT NULL,
    serial INTEGER NOT NULL,
    context INTEGER NOT NULL,
    retried_as INTEGER,
    record BLOB,  -- its attempt counts, and then its end
    spec BLOB NOT NULL,
    group_name TEXT,
    position INTEGER,
    params BLOB,  -- JSON
    origin INTEGER,  -- of a retry: its input's first job
    function INTEGER  -- its row in `functions`, if `spec` leaves it out
);
CREATE INDEX live_jobs ON jobs (id) WHERE state IS NULL;
CREATE INDEX keyed_jobs ON jobs (key) WHERE key IS NOT NULL;
CREATE TABLE files (job INTEGER, name TEXT, PRIMARY KEY (job, name)) WITHOUT ROWID;
CREATE INDEX named_files ON files (name);
CREATE TABLE attempts (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE nodes (name TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE pilots (id INTEGER PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE events (  -- those from before the migration to format 2
    seq INTEGER PRIMARY KEY,
    time REAL NOT NULL,
    type TEXT NOT NULL,
    job INTEGER,
    attempt INTEGER,
    node TEXT,
    detail BLOB  -- JSON
);
CREATE INDEX stories ON events (job);
{"".join(f"CREATE TABLE {name} {columns};" for name, columns in NEW_TABLES.items())}
{";".join(NEW_INDEXES)};
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {FORMAT};
COMMIT;
"""

_to_bytes = msgspec.msgpack.Encoder().encode
# Closing one would copy its log into the file and remove it, and a damaged journal is to be kept.
_never_closed: list[sqlite3.Connection] = []


class Damaged(Exception):
    pass


def encode(record: object) -> bytes:
    body = _to_bytes(record)
    return body + crc32(body).to_bytes(4)


def decode(blob: Any, decoder: "msgspec.msgpack.Decoder[Any]") -> Any:
    if not isinstance(blob, bytes) or len(blob) < 5 or crc32(blob[:-4]).to_bytes(4) != blob[-4:]:
        raise Damaged("a record does not match its checksum")
    return decoder.decode(blob[:-4])


def insert(db: sqlite3.Connection, table: str, row: str, rows: list[Any]) -> None:
    """Many rows to a statement, which saves a third. After an error, the caller must roll back."""
    head = f"INSERT OR FAIL INTO {table} VALUES {row}"  # FAIL needs no log to undo the statement
    whole = len(rows) - len(rows) % _ROWS
    if whole:
        groups = ([*chain.from_iterable(rows[at : at + _ROWS])] for at in range(0, whole, _ROWS))
        db.executemany(head + f", {row}" * (_ROWS - 1), groups)
    if whole < len(rows):
        db.executemany(head, rows[whole:])


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    try:
        db.execute("BEGIN")
        yield
        db.execute("COMMIT")
    except BaseException:
        if db.in_transaction:
            db.execute("ROLLBACK")
        raise


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def user_error(path: str, error: Exception) -> JournalError:
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
    if isinstance(error, OSError) or code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
        return JournalError(f"cannot use the journal {path}: {error}")
    return JournalError(
        f"the journal {path} is damaged: {error}. It is kept as it is; "
        "restore the directory from a backup, or move it away to start anew"
    )


def known_commits(path: str) -> int:
    with suppress(FileNotFoundError), open(f"{path}.commits", "rb") as file:
        return int.from_bytes(file.read(8))
    return 0


def connect(path: str) -> sqlite3.Connection:
    commits = known_commits(path)
    size = os.path.getsize(path) if os.path.exists(path) else 0
    if commits and not size:
        raise Damaged("it is empty or missing")
    if size % _SMALLEST_PAGE and not os.path.exists(f"{path}-wal"):  # SQLite would pad it
        raise Damaged("it ends in the middle of a page")
    os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))  # its log gets the same mode
    db = sqlite3.connect(path, isolation_level=None, timeout=0)
    _never_closed.append(db)
    db.execute("PRAGMA locking_mode = EXCLUSIVE")  # before WAL, which then needs no shared memory
    version = format_of(db)
    if version and db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION:
        raise Damaged("it does not hold sexton's tables")
    if version > FORMAT:
        raise JournalError(
            f"the journal {path} has format {version}, from a newer sexton, but this one reads "
            f"up to format {FORMAT}; upgrade sexton"
        )
    if version == 0:
        if commits or db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            raise Damaged("it does not hold sexton's tables")
        db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute("PRAGMA journal_mode = WAL")
    db.execute("PRAGMA synchronous = FULL")
    db.execute("PRAGMA fullfsync = ON")  # for macOS
    db.execute("PRAGMA temp_store = MEMORY")
    if version == 0:
        db.executescript(_SCHEMA)
    if size <= _CHECKED_BYTES:
        result = db.execute("PRAGMA quick_check(1)").fetchone()[0]
        if result != "ok":
            raise Damaged(result.splitlines()[-1])
    made = db.execute("SELECT max(value) FROM counters WHERE name = 'commits'").fetchone()[0] or 0
    if made < commits:
        raise Damaged(f"it ends at commit {made:,}, but {commits:,} were made")
    return db


def mark_undamaged(db: sqlite3.Connection) -> None:
    """It has been read, and may be closed like any other."""
    _never_closed.remove(db)
