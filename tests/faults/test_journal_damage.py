"""A journal that is damaged, or too new, is named and kept. Nothing is lost in silence."""

import os
import sqlite3
from contextlib import closing

import pytest
from support import cli, procs, state_dirs

import sexton

PAGE = 4096


def fill(service, *, crash):
    """After a crash most of the journal is still in its log."""
    service.up("-j0")
    for _ in range(3):
        service.ok("submit --range 1-100 -- echo {}")
    service.ok("cancel 1-100")
    if crash:
        state_dirs.kill(state_dirs.controller(service.state))
    else:
        service.ok("down")
    return service.state / "journal.db"


def contents(service):
    return {path.name: path.read_bytes() for path in service.state.glob("journal.db*")}


def restore(service, files):
    for path in service.state.glob("journal.db*"):
        path.unlink()
    for name, data in files.items():
        (service.state / name).write_bytes(data)


def zeroed(data, start, length):
    return data[:start] + bytes(length) + data[start + length :]


def assert_named_and_kept(service, words="is damaged"):
    before = contents(service)
    said = state_dirs.refused("up -j0")
    assert words in said
    assert str(service.state / "journal.db") in said
    assert contents(service).items() >= before.items()


def test_a_truncated_or_zeroed_journal(service):
    data = fill(service, crash=False).read_bytes()
    whole, middle = contents(service), len(data) // 2 // PAGE * PAGE
    for damaged in (
        *(data[:length] for length in (0, 50, PAGE, middle, len(data) - PAGE, len(data) - 100)),
        *(zeroed(data, start, PAGE) for start in (0, PAGE, middle, len(data) - PAGE)),
        data.replace(b"\xc4\x04echo", b"\xc4\x04ohce"),  # in records, which SQLite cannot check
    ):
        restore(service, whole | {"journal.db": damaged})
        assert_named_and_kept(service)
    with pytest.raises(RuntimeError, match="is damaged"):
        sexton.Pool(1, state=service.state)
    (service.state / "journal.db").unlink()
    assert_named_and_kept(service)
    restore(service, whole)
    assert service.json("up -j0")["jobs"]["queued"] == 200


def test_a_truncated_or_zeroed_log(service):
    fill(service, crash=True)
    whole = contents(service)
    log = whole["journal.db-wal"]
    for name, damaged in (
        *(("journal.db-wal", log[:length]) for length in (0, len(log) // 2, len(log) - 1)),
        *(("journal.db-wal", zeroed(log, start, PAGE)) for start in (0, len(log) // 2)),
        ("journal.db", b""),
    ):
        restore(service, whole | {name: damaged})
        assert_named_and_kept(service)
    restore(service, whole)
    assert service.json("up -j0")["jobs"]["queued"] == 200


def test_damage_to_a_finished_job_is_reported_when_it_is_read(service):
    journal = fill(service, crash=False)
    with closing(sqlite3.connect(journal)) as db, db:
        db.execute("UPDATE jobs SET record = zeroblob(20) WHERE id = 7")
    service.up("-j1")
    for line in ("show 7", "list", "logs 7"):
        assert "is damaged" in state_dirs.refused(line)
    with sexton.connect() as pool, pytest.raises(Exception, match="is damaged") as raised:
        pool.job(7)
    assert not isinstance(raised.value, KeyError)
    service.ok("wait 101-110")


def test_a_newer_format_is_left_alone(service):
    with closing(sqlite3.connect(fill(service, crash=False))) as db:
        db.execute("PRAGMA user_version = 1000")
    assert_named_and_kept(service, "newer sexton")


def test_another_programs_database_is_left_alone(service):
    service.state.mkdir(0o700)
    with closing(sqlite3.connect(service.state / "journal.db")) as db:
        db.executescript("CREATE TABLE notes (text); PRAGMA user_version = 1")
    assert_named_and_kept(service, "sexton's tables")


def test_down_ends_the_jobs_of_a_journal_that_cannot_be_opened(service):
    controller = service.up()
    service.submit(state_dirs.STUBBORN, "--grace 1h")
    cli.sleepers(2)
    state_dirs.kill(controller)
    os.truncate(service.state / "journal.db-wal", 0)
    assert "is damaged" in state_dirs.refused("down --timeout 0.1")
    assert procs.below() == []


def test_a_damaged_lock_does_no_harm_and_damaged_settings_are_named(service):
    fill(service, crash=True)
    (service.state / "lock").write_bytes(bytes(100))
    (service.state / "service.json").write_bytes(b"{")
    assert "service.json" in state_dirs.refused("up")
    service.ok("down")
    assert service.json("up -j1")["jobs"]["cancelled"] == 100
