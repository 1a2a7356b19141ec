"""A state directory that sexton 0.1.0 left in a crash opens whole, and its queued work runs.

`tests/samples/release-0.1.0/make.py` says what it holds. Its script's functions and classes were
pickled by value, so they load only under the Python that pickled them.
"""

import concurrent.futures
import pickle
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import cli, procs, state_dirs

import sexton
from sexton.client import errors

SAMPLE = Path(__file__).parents[1] / "samples/release-0.1.0/state"
SAME_PYTHON = sys.version_info[:2] == (3, 11)
LARGE = 40_000

RESULTS = {
    "function": 42,
    "function again": 15,
    "closure": 7,
    "partial": (3, 1),
    "initializer": f"hello {LARGE}",
    "shared": 1000,
    "large": b"X" * LARGE,
    "buffer": b"y" * LARGE,
    "report": "reported",
    "joblib": [0, 3, 6],
    "parent": [0, 3],
}
PUBLIC = "Cancelled CommandFailed Job JobCrashed JobError JobLost JobTimeout OutOfMemory Pilot Pool"
PUBLIC += " connect current_pool report"
HIDDEN = "CommandCrashed PicklingFailed NoSuchJob RemoteTraceback"

# The sample's jobs and pilots look for their Python under /run.
WITH_THIS_PYTHON = """
mount -t tmpfs tmpfs /run && mkdir /run/sexton /run/others &&
ln -s "$1" /run/base && ln -s "$2" /run/sexton/site-packages &&
ln -s "$3" /run/others/site-packages && shift 3 && exec "$@"
"""


@pytest.fixture
def sample(service):
    """The service, up. Its node is drained, as it was in the crash."""

    def up(*prefix):
        shutil.copytree(SAMPLE, service.state)
        subprocess.run([*prefix, *cli.words("up --name sample")], check=True, timeout=60)
        return service

    return up


def named(service, name):
    return [job["id"] for job in service.json("list") if job["name"] == name]


def check_calls(service, pool, stage):
    """The sample has each of these twice: `ended` before the crash, and `queued`."""
    ids = {job["name"].removeprefix(f"{stage} "): job["id"] for job in service.json("list")
           if job["name"].startswith(stage)}  # fmt: skip

    def job(name):
        return pool.job(ids[name])

    assert {name: job(name).result() for name in RESULTS} == RESULTS
    assert job("input").result().stdout.split() == [b"40000"]
    chunks = [pool.job(each).result() for each in named(service, f"{stage} chunk")]
    assert chunks == [[0, 3], [6, 9], [12]]
    resumed = pool.options(key=f"{stage}-map").map(str, range(5), chunksize=2)
    assert list(resumed) == [0, 3, 6, 9, 12]

    expected = {name: getattr(sexton, name) for name in PUBLIC.split()}
    expected |= {name: getattr(errors, name) for name in HIDDEN.split()}
    assert job("names").result() == expected
    assert type(job("backend").result()).__module__ == "sexton.joblib"
    crash = job("crash").exception()
    assert isinstance(crash, sexton.CommandFailed)
    assert isinstance(crash, sexton.JobCrashed)
    assert (crash.returncode, crash.cmd, crash.stderr) == (-9, ["sim"], b"err")
    assert isinstance(job("no such job").exception(), errors.NoSuchJob)
    assert isinstance(job("unpicklable").exception(), pickle.PicklingError)

    if SAME_PYTHON:
        point = job("class").result()
        assert (repr(point), point.norm()) == ("Point(x=21, y=0)", 21)
        refusal = job("own exception").exception()
        assert (type(refusal).__name__, refusal.args) == ("Refusal", ("no",))
        assert "in refuse" in str(refusal.__cause__)


def test_it_opens_whole(sample):
    service = sample()
    ids = {job["name"]: job["id"] for job in service.json("list")}
    with sexton.connect() as pool:
        check_calls(service, pool, "ended")
        assert pool.job(ids["on a pilot"]).result() == 6

        # These ended while the controller was frozen, so only the spool knows.
        assert pool.job(ids["spooled large"]).result() == "s" * LARGE
        failure = pool.job(ids["spooled command"]).exception()
        assert (failure.returncode, failure.stdout) == (3, b"spooled\n")
        assert pool.job(ids["spooled call"]).wait() == "done"
        assert service.ok(f"logs {ids['spooled call']}") == "printed\n"
        if SAME_PYTHON:
            assert repr(pool.job(ids["spooled call"]).result()) == "Point(x=1, y=2)"

        # A reentrant parent was waiting for its child. It will make a new one.
        assert pool.job(ids["child of stalled"]).wait() == "cancelled"
        service.until(ids["stalled parent"], "queued")

        assert pool.pilots()[3].wait(30) == "failed"  # it was running
        pilots = service.json("pilot list")
        assert [(each["auto"], each["parent"], each["state"]) for each in pilots] == [
            (True, None, "pending"),
            (False, 1, "done"),
            (False, None, "done"),
            (False, None, "failed"),
            (True, None, "pending"),
        ]
        assert [each["reason"] for each in pilots[1:3]] == ["idle", "time limit"]
        assert "joined as sample.p4.1" in service.ok("pilot logs 4")
        procs.until(lambda: service.node("sample")["state"] == "drained")
        assert service.node("sample")["reason"].startswith(f"after job {ids['dirty']}")
        assert pool.audit() == []

    jobs = service.json("list")
    assert [job["id"] for job in jobs] == list(range(1, 57))
    assert [job["state"] for job in jobs[31:]] == ["queued"] * 23 + ["waiting"] * 2
    assert {job["attempts"] for job in jobs if job["name"].startswith("spooled")} == {1}
    events = service.events()
    assert [each["seq"] for each in events] == list(range(1, len(events) + 1))


@state_dirs.root_only
def test_its_queued_work_runs(sample):
    places = sys.base_prefix, Path(sexton.__file__).parents[1], sysconfig.get_path("purelib")
    service = sample("unshare", "--mount", "sh", "-c", WITH_THIS_PYTHON, "sh", *places)
    ids = {job["name"]: job["id"] for job in service.json("list")}
    with sexton.connect() as pool:
        if not SAME_PYTHON:
            commands = [ids["queued input"], ids["queued command"], ids["queued far"]]
            calls = [job for job in pool.jobs()[31:] if job.id not in commands]
            for job in [*calls, pool.job(ids["stalled parent"])]:
                job.cancel()
                job.wait()
        pool.undrain("sample")
        assert pool.job(ids["queued command"]).result().stdout == b"first\n"
        assert pool.job(ids["queued input"]).result().stdout.split() == [b"40000"]
        if not SAME_PYTHON:
            procs.until(lambda: "added with Python 3.11" in service.ok("pilot list --json"))
            return
        assert not concurrent.futures.wait(pool.jobs(), timeout=90).not_done
        check_calls(service, pool, "queued")
        assert pool.job(ids["stalled parent"]).result() == b"child\n"
        # Each automatic request has its own form of the command that starts a pilot.
        assert repr(pool.job(ids["queued near"]).result()) == "Point(x=6, y=0)"
        assert pool.job(ids["queued far"]).result().stdout == b"set\n"
        assert pool.audit() == []
