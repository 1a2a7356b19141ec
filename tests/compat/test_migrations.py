"""The released samples, taken through steps to a later format, and read without any."""

import hashlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from sexton.journal import migrations, schema
from sexton.journal.interface import Filter
from sexton.journal.reader import JournalReader
from sexton.journal.writer import JournalWriter
from sexton.model import released
from sexton.model.jobs import Outcome
from sexton.model.records import NodeRecord

SAMPLES = sorted((Path(__file__).parents[1] / "samples").glob("*/state"))
NOW = schema.FORMAT


@pytest.fixture(params=SAMPLES, ids=lambda path: path.parent.name)
def journal(request, tmp_path):
    shutil.copytree(request.param, tmp_path / "state")
    return str(tmp_path / "state/journal.db")


def contents(path):
    """All that a reader can say of the journal."""
    with closing(JournalReader(path)) as reader:
        live = reader.snapshot()
        rows, last = [], 0
        while last < reader.last_job:
            page, last = reader.page(last + 1, reader.last_job, Filter())
            rows += page
        assert rows
        jobs = [reader.job(row.id) for row in rows]
        events = reader.events(None, 0)
        held = live.nodes, live.attempts, live.pilots, live.groups, live.ranges
        return list(live.jobs), held, rows, jobs, events


def query(path, statement):
    with closing(sqlite3.connect(path)) as db:
        return db.execute(statement).fetchall()


def layout(path):
    columns = [row[1] for row in query(path, "PRAGMA table_info(jobs)")]
    return query(path, "PRAGMA user_version")[0][0], [each for each in columns if "new" in each]


def add_steps(monkeypatch, *steps):
    monkeypatch.setattr(schema, "FORMAT", NOW + len(steps))
    monkeypatch.setattr(migrations, "STEPS", migrations.STEPS | dict(enumerate(steps, NOW)))


def add_column(name):
    return lambda db: db.execute(f"ALTER TABLE jobs ADD COLUMN {name}")


def open_for_writing(path):
    with closing(JournalWriter(path)) as writer:
        list(writer.snapshot().jobs)


def test_every_earlier_format_has_its_step():
    assert sorted(migrations.STEPS) == list(range(1, schema.FORMAT))


def test_steps_run_in_order_after_a_copy_is_set_aside(journal, monkeypatch):
    before, (was, _) = contents(journal), layout(journal)
    add_steps(monkeypatch, add_column("new_a"), add_column("new_b"))
    open_for_writing(journal)
    assert layout(journal) == (NOW + 2, ["new_a", "new_b"])
    assert contents(journal) == before
    copy = f"{journal}.format-{was}"
    assert os.stat(copy).st_mode & 0o077 == 0
    assert (layout(copy), contents(copy)) == ((was, []), before)


def test_a_journal_that_is_up_to_date_is_not_copied(journal):
    open_for_writing(journal)
    copies = list(Path(journal).parent.glob(f"*.format-{NOW}*"))
    assert copies == []


INTERRUPTED_START = """
import os, sys
from sexton.journal import migrations, schema, writer

def stop_halfway(db):
    db.execute("PRAGMA cache_size = 1")  # so that the changes reach the log
    db.execute("DELETE FROM events")
    db.execute("DELETE FROM jobs")
    exec(sys.argv[2])

migrations.STEPS[schema.FORMAT] = lambda db: db.execute("ALTER TABLE jobs ADD COLUMN new_a")
migrations.STEPS[schema.FORMAT + 1] = stop_halfway
schema.FORMAT += 2
writer.JournalWriter(sys.argv[1])
"""


@pytest.mark.parametrize(
    ("mishap", "status", "message"),
    [
        ("db.execute('SELECT * FROM nowhere')", 1, "JournalError: cannot use the journal"),
        ("os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
    ],
)
def test_an_interrupted_step_is_undone_and_taken_again(
    journal, monkeypatch, mishap, status, message
):
    before = contents(journal)
    argv = [sys.executable, "-c", INTERRUPTED_START, journal, mishap]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == status and message in done.stderr
    add_steps(monkeypatch, add_column("new_a"), add_column("new_b"))
    assert (layout(journal), contents(journal)) == ((NOW + 1, ["new_a"]), before)
    open_for_writing(journal)
    assert (layout(journal), contents(journal)) == ((NOW + 2, ["new_a", "new_b"]), before)


def test_reading_never_migrates(journal, monkeypatch):
    def digests():
        files = Path(journal).parent.glob("journal*")
        return {each.name: hashlib.sha256(each.read_bytes()).hexdigest() for each in files}

    before = contents(journal)  # which also moves SQLite's log into the file
    files = digests()
    add_steps(monkeypatch, add_column("new_a"))
    assert (contents(journal), digests()) == (before, files)


@pytest.mark.parametrize(
    ("reason", "stored", "expected"),
    [
        ("for job 7, the prolog failed", None, "prolog"),
        ("after job 7, housekeeping failed", None, "housekeeping"),
        ("for job security", None, "user"),
        ("for job 7, which Ann needs it for", "user", "user"),
        (None, None, None),
    ],
)
def test_a_drain_of_the_release_gets_its_code(reason, stored, expected):
    record = NodeRecord(None, True, None, "away", "", reason, {}, stored)
    assert released.node(record).drained_by == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        ("its result could not be pickled: TypeError", True),
        ("its exception, a Odd, could not be pickled: TypeError", True),
        ("its function could not be unpickled in the worker: it could not be pickled", False),
    ],
)
def test_a_pickling_error_of_the_release_gets_its_code(error, expected):
    assert released.outcome(Outcome(reason="exception", error=error)).is_unpicklable is expected
