"""Plants discrepancies in a service's journal and process table, and audits it under load."""

import contextlib
import json
import os
import signal
import sqlite3
import subprocess
import threading
import time
from pathlib import Path

import pytest
from support import cli, procs
from support.holdings import LISTEN, all_is_free, began, busy, flag, gate, join, kill, let_go, node

import sexton
from sexton.journal.events import EventTable

LAST = ["last_event"]
COLUMNS = "time, type, job, attempt, node, detail"
REPEAT = f"INSERT INTO events ({COLUMNS}) SELECT {COLUMNS} FROM events WHERE job = 1 AND type = "


def as_rows(db):
    """Moves the events out of their blocks, to where SQL can edit them."""
    for seq, when, each in list(EventTable(db).between(0, 2**62)):
        row = seq, when, each.type, each.job, each.attempt, each.node, json.dumps(each.detail)
        db.execute("REPLACE INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", row)
    for table in ("event_blocks", "job_blocks", "range_blocks"):
        db.execute(f"DELETE FROM {table}")


@contextlib.contextmanager
def journal(service):
    """Kills the controller, lends its journal, and starts the next. Jobs run on."""
    kill(service.json("status")["controller"]["pid"])
    [path] = [each for each in service.state.glob("journal*") if each.read_bytes()[:6] == b"SQLite"]
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        as_rows(db)
        yield db
        db.execute("UPDATE counters SET value = (SELECT max(seq) FROM events) WHERE name = ?", LAST)
    service.up("")
    procs.until(lambda: all(each["connected"] for each in service.json("nodes")))


def brief(findings):
    return sorted((each["kind"], each["job"], each["fixed"]) for each in findings)


@pytest.mark.parametrize(
    ("edits", "kind"),
    [
        (["DELETE FROM events WHERE job = 1 AND type = 'release'"], "unreleased_grant"),
        ([REPEAT + "'grant'"] * 2, "unreleased_grant"),
        ([REPEAT + "'release'"] * 2, "double_release"),
    ],
)
def test_a_wrong_journal_is_found_and_mended_by_events(service, edits, kind):
    service.up()
    service.ok(f"wait {service.submit('true')} {service.submit('true')}")
    with journal(service) as db:
        for edit in edits:
            db.execute(edit)
    assert service.json("status")["audit"] is None
    found = cli.sexton("audit")
    assert found.returncode == 1 and f"{kind} here 1" in " ".join(found.stdout.decode().split())
    assert service.json("status")["audit"]["findings"] == 1
    assert "1 finding" in service.ok("status")
    with sexton.connect() as pool, sexton.connect() as other:
        rival = threading.Thread(target=other.audit, args=[True])
        rival.start()
        assert brief(pool.audit(fix=True)) in ([(kind, 1, True)], [])
        rival.join()
    assert service.events(1)[-1]["by"] == "audit"
    with journal(service):
        pass
    assert service.json("audit") == []
    assert service.json("status")["audit"]["findings"] == 0


@pytest.mark.parametrize(
    "edit",
    [
        "DELETE FROM events WHERE job = 1 AND type = 'grant'",
        REPEAT.replace("SELECT time, type", "SELECT time, 'release'") + "'grant'",
        REPEAT + "'grant'",
    ],
)
def test_the_record_of_a_running_job_is_mended_and_its_grant_stays(service, edit):
    service.up()
    service.submit(gate("a"))
    began("a")
    with journal(service) as db:
        db.execute(edit)
    with sexton.connect() as pool:
        assert [(each["job"], each["fixed"]) for each in pool.audit(fix=True)] == [(1, True)]
        assert (pool.audit(), busy(pool)) == ([], ["here"])
        let_go("a")
        assert pool.job(1).wait(30) == "done"
        all_is_free(pool)


def test_a_grant_that_outlived_its_job_in_the_journal_does_not_stop_the_service(service):
    service.up()
    service.submit(gate("a"))
    began("a")
    with journal(service) as db:
        [row] = db.execute("SELECT * FROM attempts")
    let_go("a")
    service.ok("wait 1")
    with journal(service) as db:
        db.execute("INSERT INTO attempts VALUES (?, ?)", row)
        db.execute("DELETE FROM events WHERE type = 'release'")
    with sexton.connect() as pool:
        pool.audit(fix=True)
        all_is_free(pool)
        assert pool.job(1).wait(30) == "done"


@contextlib.contextmanager
def revenant():
    """A process with the environment that a job left in the file `environ`."""
    pairs = [each.split(b"=", 1) for each in Path("environ").read_bytes().split(b"\0") if each]
    with subprocess.Popen(["sleep", "600"], env=dict(pairs)) as process:
        try:
            procs.until(lambda: b"SEXTON_JOB" in Path(f"/proc/{process.pid}/environ").read_bytes())
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("kind", ["command", "function"])
def test_a_process_of_an_ended_job_is_found_while_its_slot_serves_another(kind, tmp_path):
    def submit(script):
        here = pool.options(cwd=tmp_path)
        return here.command(script) if kind == "command" else here.submit(os.system, script)

    with sexton.Pool(1) as pool, contextlib.chdir(tmp_path):
        submit("env -0 >environ").result(30)
        running = submit(gate("a"))
        began("a")
        stranger = subprocess.Popen(["sleep", "600"], env={"SEXTON_JOB": "1"})
        with stranger, revenant() as process:
            try:
                [finding] = pool.audit()
                assert (finding["kind"], finding["pids"]) == ("stray_processes", [process.pid])
                assert process.poll() is None
                assert brief(pool.audit(fix=True)) == [("stray_processes", 1, True)]
                assert (process.poll(), stranger.poll()) == (-signal.SIGKILL, None)
            finally:
                stranger.kill()
                let_go("a")
        assert (running.wait(30), pool.audit()) == ("done", [])


def test_a_grant_is_released_only_after_the_processes_of_its_job_are_dead(service, containment):
    service.up()
    service.ok(f"wait {service.submit('env -0 >environ')}")
    with journal(service) as db:
        db.execute("DELETE FROM events WHERE type = 'release'")
    with sexton.connect() as pool, revenant() as process:
        found = brief(pool.audit(fix=True))
        assert found == [("stray_processes", 1, True), ("unreleased_grant", 1, True)]
        assert (process.poll(), pool.audit()) == (-signal.SIGKILL, [])
    assert [each["type"] for each in service.events(1)[-2:]] == ["signal", "release"]


def test_nothing_is_freed_on_a_node_that_cannot_be_asked(service):
    service.up(f"-j0 {LISTEN}")
    agent = service.agent("far")
    service.ok(f"wait {service.submit('true')}")
    with journal(service) as db:
        db.execute("DELETE FROM events WHERE type = 'release'")
    agent.kill()
    with sexton.connect() as pool:
        procs.until(lambda: not node(pool)["connected"])
        found = [(each["kind"], each["fixed"]) for each in pool.audit(fix=True)]
        assert found == [("unreleased_grant", False), ("unreachable", False)]
        join(service, pool, ["far"])
        assert brief(pool.audit(fix=True)) == [("unreleased_grant", 1, True)]


def test_a_pool_inside_a_job_raises_no_alarm_inside_or_out(pool):
    def nested():
        with sexton.Pool(2, max_tasks_per_child=1) as inner:
            jobs = [inner.submit(int) for _ in range(40)] + [inner.command("sleep 0.1")]
            found = []
            while not all(job.done() for job in jobs):
                found += inner.audit()
            return found

    pool.command("true").result(30)
    assert pool.submit(int).result(30) == 0
    job = pool.submit(nested)
    while not job.done():
        assert pool.audit() == []
    assert job.result() == []


def test_no_false_alarm_under_full_load_or_while_jobs_are_forgotten(service):
    service.up(f"-j3 --name here --gpus 1 {LISTEN}")
    with sexton.connect() as pool:
        join(service, pool, ["far"], "-j2")
        join(service, pool, ["tidy"], f"-j2 {flag('prolog', 'true')} {flag('housekeeping', ':')}")
        stop, jobs = threading.Event(), []

        def load():
            while not stop.is_set():
                batch = [pool.submit(int) for _ in range(150)]
                batch += [pool.command("sleep 600 & true") for _ in range(5)]
                batch += [pool.options(gpus=0.5).submit(int), pool.options(nodes=2).command("true")]
                batch += [pool.options(retries=1).submit(os._exit, 1)]
                batch += [pool.options(timeout=0.05).submit(time.sleep, 600)]
                for job in batch[::7]:
                    job.cancel()
                jobs.extend(job.wait(30) for job in batch)

        def forget():
            while not stop.is_set():
                forgets.append(cli.sexton("forget --all").returncode)

        forgets = []
        threads = [threading.Thread(target=each) for each in (load, load, forget)]
        for thread in threads:
            thread.start()
        try:
            audits = 0
            while audits < 50 or len(jobs) < 2000 or len(forgets) < 5:
                assert pool.audit(fix=True) == []
                assert all(thread.is_alive() for thread in threads)
                audits += 1
        finally:
            stop.set()
            for thread in threads:
                thread.join()
        assert set(forgets) == {0}
        all_is_free(pool)
