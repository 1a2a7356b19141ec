"""What the tests of services and of pools with a state directory share."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from support import cli, procs

root_only = pytest.mark.skipif(
    os.geteuid() != 0 and os.environ.get("CI") != "true", reason="needs root"
)

# A job with a daemon that ignores SIGTERM. It counts as two of `cli.sleepers`.
STUBBORN = "(trap '' TERM; setsid sleep 600 &); exec sleep 600"


def controller(state):
    """The pid of the last controller, or None after an orderly end."""
    address = json.loads(Path(state, "lock").read_text())
    return address and address["pid"]


def kill(*pids):
    """All are stopped first, so that none sees another die."""
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, signum)
    procs.until(lambda: not any(map(procs.alive, pids)))


def ours():
    """Every process of sexton's own: controller, agent, fork server, keepers and workers."""
    return procs.running("import sexton")


def lines(path):
    return Path(path).read_text().splitlines() if os.path.exists(path) else []


def size(directory):
    """Of a state directory, but for its spools, which compact themselves."""
    return sum(path.stat().st_size for name in ("*", "blobs/*") for path in directory.glob(name))


def refused(line, *more, **given):
    """Returns the one line with which a command turns down its input."""
    done = cli.sexton(line, *more, **given)
    assert (done.returncode, done.stderr.count(b"\n")) == (2, 1), done.stderr
    return done.stderr.decode()


def python(source, **given):
    """Starts a client."""
    argv = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.Popen(argv, stdin=subprocess.DEVNULL, preexec_fn=cli.reset_signals, **given)


def note(path, value, gate=None):
    """A job that records its start, and may then wait for a file."""
    with open(path, "a") as file:
        file.write(f"{value}\n")
    while gate and not os.path.exists(gate):
        time.sleep(0.01)
    return value
