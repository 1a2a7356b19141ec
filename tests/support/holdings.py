"""Looks at what nodes hold, and makes jobs and scripts that wait for the test."""

import os
import shlex
import signal
from pathlib import Path

from support import cli, procs

LISTEN = "--listen 127.0.0.1:0"


def gate(name):
    """Shell text that makes the file NAME.began, and goes on once NAME.go exists."""
    return f"touch {name}.began; {cli.wait_for_file(f'{name}.go')}"


def began(*names):
    procs.until(lambda: all(Path(f"{name}.began").exists() for name in names))


def let_go(*names):
    for name in names:
        Path(f"{name}.go").touch()


def flag(name, script):
    return f"--{name} {shlex.quote(script)}"


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def node(pool, name=None):
    return next(each for each in pool.nodes() if name in (None, each["name"]))


def until_state(pool, state, name=None):
    return procs.until(lambda: (found := node(pool, name))["state"] == state and found)


def busy(pool):
    """The names of the nodes of which something is not free."""
    return [each["name"] for each in pool.nodes() if each["free"] != each["total"]]


def all_is_free(pool):
    procs.until(lambda: not busy(pool))
    assert pool.audit() == []


def join(service, pool, names, flags="-j1", **given):
    """Starts the agents side by side, and returns them by name."""
    agents = {name: service.agent(name, flags, wait=False, **given) for name in names}
    pids = {agent.pid for agent in agents.values()}
    procs.until(lambda: pids <= {each["pid"] for each in pool.nodes() if each["connected"]})
    return agents


def releases(service, job_id):
    """The node of each release, and whether it is the final one."""
    events = service.events(job_id)
    assert "bug" not in [each["type"] for each in events]
    return [(each["node"], each["final"]) for each in events if each["type"] == "release"]


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    procs.until(lambda: not procs.alive(pid))
