"""`sexton down` stops a service of another protocol, and all else points to it."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, procs, state_dirs

import sexton
from sexton.wire import greetings

# It shows that it was cancelled before it was killed.
WITH_A_LONG_GRACE = "trap 'touch warned' TERM; sh -c \"trap '' TERM; exec sleep 600\" & wait; wait"


class Other:
    """A copy of sexton that speaks another protocol."""

    def __init__(self, directory, protocol):
        self.directory = directory
        without = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(sexton.__file__).parent, directory / "sexton", ignore=without)
        self.edit("wire/greetings.py", r"(?m)^PROTOCOL = \d+", f"PROTOCOL = {protocol}")

    def edit(self, name, pattern, new):
        path = self.directory / "sexton" / name
        text, count = re.subn(pattern, new, path.read_text())
        assert count == 1
        path.write_text(text)

    def ok(self, line, *more):
        env = os.environ | {"PYTHONPATH": str(self.directory)}
        done = cli.sexton(line, *more, env=env)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    def start(self, *flags):
        """One job runs on its only CPU, and one is queued."""
        self.ok("up -j1 --name here")
        self.ok("submit --grace 1h", *flags, "--", "sh", "-c", WITH_A_LONG_GRACE)
        self.ok("submit --node here -- echo later")
        cli.sleepers(1)


@pytest.fixture
def other(tmp_path, service):
    return Other(tmp_path / "other", greetings.PROTOCOL - 1)


def check_stopped(service):
    assert procs.below() == []
    service.up("-j0")
    assert [job["state"] for job in service.json("list")] == ["cancelled", "queued"]
    service.up("-j1 --name here")
    assert service.ok("logs -f 2") == "later\n"
    service.ok("audit")


@pytest.mark.parametrize("fate", ["alive", "frozen", "dead", "dead, and its agent frozen"])
def test_down_stops_an_older_service(service, other, fate):
    other.start()
    controller = state_dirs.controller(service.state)
    if "agent" in fate:
        os.kill(*procs.running("mains.agent.local"), signal.SIGSTOP)
    if fate == "frozen":
        os.kill(controller, signal.SIGSTOP)
    elif "dead" in fate:
        state_dirs.kill(controller)
    assert service.json("down --timeout 0.5") == {"unsettled": None}
    check_stopped(service)


@pytest.mark.parametrize("fate", ["alive", "dead"])
def test_down_cancels_and_waits_for_its_timeout(service, other, fate):
    other.start()
    if fate == "dead":
        state_dirs.kill(state_dirs.controller(service.state))
    with cli.started("down --timeout 1h") as patient:
        procs.until(Path("warned").exists)
        assert (patient.poll(), len(cli.sleepers(1))) == (None, 1)
        service.ok("down --timeout 0")
        assert patient.wait(30) == 0
    check_stopped(service)


@pytest.mark.parametrize("understands", [True, False])
def test_down_stops_a_newer_service(service, tmp_path, understands):
    other = Other(tmp_path / "other", greetings.PROTOCOL + 1)
    if not understands:
        other.edit(
            "protocol/client.py",
            r"class Down\(ArrayRecord, tag=12\)",
            "class Down(ArrayRecord, tag=99)",
        )
    other.start()
    service.ok("down --timeout 0.5")
    check_stopped(service)


@pytest.mark.parametrize("fate", ["alive", "dead"])
def test_down_ends_its_pilots(service, other, fate):
    other.ok("up -j0")
    other.ok("pilot add local --cpus 1")
    other.ok("submit --grace 1h -- sh -c", state_dirs.STUBBORN)
    cli.sleepers(2)
    if fate == "dead":
        state_dirs.kill(state_dirs.controller(service.state))
    service.ok("down --timeout 0.5")
    assert procs.below() == []
    service.up("-j0")
    assert service.json("pilot list")[0]["state"] == "killed"
    # With its controller dead, the pilot had nobody to report to.
    assert service.job(1)["reason"] == ("lost" if fate == "dead" else "cancel")


def test_all_else_points_to_down(service, other):
    other.start()
    for line in (
        "up",
        "up -j3",
        "status",
        "submit -- true",
        "cancel 1",
        "top --json",
        "report r.html",
    ):
        said = state_dirs.refused(line)
        assert "`sexton down`" in said, line
        assert f"(protocol {greetings.PROTOCOL - 1})" in said, line
    argv = [sys.executable, "-c", "import sexton; sexton.connect()"]
    assert b"`sexton down`" in subprocess.run(argv, capture_output=True, timeout=60).stderr
    assert len(cli.sleepers(1)) == 1
