"""Journal format 1, of version 0.1.0: migrates it, or shows it to a reader as if it had been.

It has no groups. A job that ran again under its key was not linked to the earlier one, and a job
that was retried still counted as failed.
"""

import sqlite3

from sexton.journal import schema

_RUN_AGAIN = """
    SELECT id, state, coalesce(
        retried_as, (SELECT min(id) FROM main.jobs WHERE key = old.key AND id > old.id))
    FROM main.jobs AS old
    WHERE retried_as NOTNULL OR (key NOTNULL AND state IN ('failed', 'cancelled')) ORDER BY id"""


def _link_retries(db: sqlite3.Connection) -> None:
    """Makes the temporary tables `links` and `new_counters`."""
    counters = dict(db.execute("SELECT name, value FROM main.counters"))
    retries: dict[int, int] = {}
    origins: dict[int, int] = {}
    for job, state, retry in db.execute(_RUN_AGAIN).fetchall():
        if retry:
            retries[job] = retry
            counters[state] -= 1
            if retry > job:  # or else its key found an earlier job
                origins.setdefault(retry, origins.get(job, job))
    db.execute("CREATE TEMP TABLE links (job INTEGER PRIMARY KEY, retry INTEGER, origin INTEGER)")
    links = [(job, retries.get(job), origins.get(job)) for job in retries | origins]
    db.executemany("INSERT INTO links VALUES (?, ?, ?)", links)
    db.execute("CREATE TEMP TABLE new_counters (name TEXT, value INTEGER)")
    db.executemany("INSERT INTO new_counters VALUES (?, ?)", counters.items())


def migrate(db: sqlite3.Connection) -> None:
    _link_retries(db)
    for column in schema.NEW_COLUMNS:
        db.execute(f"ALTER TABLE jobs ADD COLUMN {column}")
    db.execute(
        """UPDATE jobs SET (retried_as, origin) = (SELECT retry, origin FROM links WHERE job = id)
           WHERE id IN (SELECT job FROM links)"""
    )
    db.execute("REPLACE INTO counters SELECT * FROM new_counters")
    for table in ("links", "new_counters"):
        db.execute(f"DROP TABLE {table}")
    for name, columns in schema.NEW_TABLES.items():
        db.execute(f"CREATE TABLE {name} {columns}")
    for statement in schema.NEW_INDEXES:
        db.execute(statement)


def adapt(db: sqlite3.Connection) -> None:
    """Temporary tables and views hide those of the same names, and the file stays as it is."""
    _link_retries(db)
    db.execute("CREATE INDEX temp.retries ON links (origin)")
    db.execute("CREATE TEMP VIEW counters AS SELECT * FROM new_counters")
    db.execute(
        """CREATE TEMP VIEW jobs AS SELECT
               id, state, name, key, owner, serial, context, retry AS retried_as, record, spec,
               NULL AS group_name, NULL AS position, NULL AS params, origin, NULL AS function
           FROM main.jobs LEFT JOIN links ON job = id"""
    )
    for name, columns in schema.NEW_TABLES.items():
        db.execute(f"CREATE TEMP TABLE {name} {columns}")
