"""Every release opens the stored samples whole. A sample is never made again."""

import shutil
from pathlib import Path

from support import cli

import sexton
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
