"""Every release opens the stored samples whole. A sample is never made again."""

import shutil
from contextlib import closing
from pathlib import Path
from pickle import loads

from support import cli

import sexton
from sexton.journal.reader import JournalReader
from sexton.journal.schema import FORMAT

SAMPLES = Path(__file__).parents[1] / "samples"


def test_this_format_has_a_sample():
    assert (SAMPLES / f"format-{FORMAT}/state/journal.db").exists()


def test_format_1_opens_whole(service):
    shutil.copytree(SAMPLES / "format-1/state", service.state)
    service.up()
    service.ok("wait 6 8 9")
    assert [(job["state"], job["reason"], job["attempts"]) for job in service.json("list")] == [
        ("done", None, 1),
        ("failed", "exit", 2),
        ("done", None, 1),
        ("done", None, 1),
        ("failed", "lost", 1),  # it was running
        ("done", None, 2),  # so was this one, which is reentrant
        ("cancelled", "cancel", 0),
        ("done", None, 1),  # it was queued
        ("done", None, 1),  # and this one waited for it
    ]
    first = cli.sexton("logs 1")
    assert (first.stdout, first.stderr) == (b"out\n", b"err\n")
    assert [service.ok(f"logs {job}") for job in (3, 6, 8)] == ["x" * 70000, "again\n", "kept\n"]
    queued = service.job(8)
    assert (queued["name"], queued["priority"], queued["timeout"]) == ("queued", 2, 600)
    events = service.events()
    assert [each["seq"] for each in events] == list(range(1, len(events) + 1))
    story = [each["type"] for each in events if each.get("job") == 1]
    assert {"submit", "grant", "start", "finish", "release"} <= set(story)
    with sexton.connect() as pool:
        assert pool.job(4).result() == (3, 1)
        assert pool.options(key="greeting").command("false").id == 1
        assert pool.command("true").id == 10
        assert pool.audit() == []


def test_format_2_opens_whole(service):
    shutil.copytree(SAMPLES / "format-2/state", service.state)
    service.state.chmod(0o700)  # which git does not keep

    def counts():
        groups = service.json("groups")
        return {g["name"]: {state: n for state, n in g["jobs"].items() if n} for g in groups}

    ended = {"fit": {"done": 3}, "mapped": {"done": 2}, "short": {"done": 2000}}
    live = {"slow": {"running": 1, "queued": 1}, "each": {"waiting": 2}, "many": {"waiting": 1000}}
    assert counts() == ended | live | {"queued": {"queued": 100}}
    with closing(JournalReader(str(service.state / "journal.db"))) as reader:
        calls = [reader.job(job).spec.task for job in range(3011, 3111)]
    assert [loads(call.function)(*loads(call.arguments)[0]) for call in calls] == [
        *range(100, 0, -1)
    ]
    service.up()
    service.ok("wait 7-3010")
    with sexton.connect() as pool:  # those calls are tried, with a Python that is not here
        assert all("/run/python" in str(job.exception()) for job in pool.jobs(group="queued"))
    assert counts() == ended | {
        "slow": {"done": 2},
        "each": {"done": 2},
        "many": {"done": 1000},
        "queued": {"failed": 100},
    }
    assert [(j["id"], j["params"], j["results"]) for j in service.json("list --group fit")] == [
        (1, {"1": "1"}, {"square": 1}),
        (4, {"1": "2"}, {"square": 4}),
        (3, {"1": "3"}, {"square": 9}),
    ]
    logs = ("2 --attempt 1", "2", "10", "--group many --where 1=9")
    assert [service.ok(f"logs {each}") for each in logs] == ["try 1\n", "try 2\n", "b\n", "9\n"]
    with sexton.connect() as pool:
        assert [job.result() for job in pool.jobs(group="mapped")] == [1, 2]
        assert [job.result() for job in pool.jobs(group="short")] == list(range(2000, 0, -1))
        assert [each["type"] for each in service.events(3000)][-3:] == ["finish", "done", "release"]
        assert pool.audit() == []
