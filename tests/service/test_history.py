"""Commands that only read work on a state directory whose service is down, and start nothing."""

import shutil
from pathlib import Path

from support import cli, procs, state_dirs
from support.state_dirs import refused

SAMPLES = Path(__file__).parents[1] / "samples"
READS = ("groups", "list", "list --csv", "show 1", "logs 1", "events 1", "wait 1", "pilot list")


def test_they_say_what_the_service_said(service):
    service.up()
    service.ok("submit --wait --shell -- 'echo {}; echo n={} >$SEXTON_RESULT' ::: 1 2")
    service.ok("drain here")
    service.ok("submit -- touch ran")
    before = [service.ok(line) for line in READS]
    service.ok("down")
    assert [service.ok(line) for line in READS] == before
    assert [node["name"] for node in service.json("nodes")] == ["here"]
    assert "1 queued" in service.ok("top")
    for line in ("status", "wait 3", "logs -f 3", "cancel 3", "retry 1", "forget 1"):
        assert "sexton up" in refused(line), line
    procs.until(lambda: not procs.below())
    assert not Path("ran").exists()
    assert "sexton up" in refused("list --state nowhere") and not Path("nowhere").exists()


def test_format_1_is_read_as_it_stands(service):
    shutil.copytree(SAMPLES / "format-1/state", service.state)
    for line in READS:
        service.ok(line)
    assert [row["state"] for row in service.table()][:3] == ["done", "failed", "done"]
    assert (service.ok("logs 3"), service.job(8)["state"]) == ("x" * 70000, "queued")
    assert cli.sexton("wait 1-4").returncode == 1
    assert not list(service.state.glob("*.format-1"))


def test_a_reader_does_not_keep_the_service_from_starting(service):
    service.up("-j0")
    service.ok("submit --range 1-20000 -- true {}")
    service.ok("down")
    with cli.started("list --csv") as reader:
        assert cli.read_line(reader.stdout).startswith(b"1,id,")
        state_dirs.kill(service.up("-j0"))
        rows = reader.stdout.readall().splitlines()
        assert reader.wait() == 0
    assert [row.split(b",")[0] for row in rows] == [b"%d" % n for n in range(1, 20_001)]
