"""Lowers the limits of running processes, and runs programs as a user who is not root."""

import contextlib
import os
import resource
import subprocess
import sys
import textwrap

from support import procs


@contextlib.contextmanager
def lowered(pid, kind, soft):
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (soft, before[1]))
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, kind, before)


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def one(text):
    """The oldest live descendant whose command line holds the text."""
    return procs.until(lambda: procs.running(text))[0]


def run_unprivileged(source, prefix=()):
    """Root ignores the limit on processes, and sees every process.

    The limit counts all of a user's processes, so each test process has a user id of its own.
    """
    from support.unkillable import MAY_READ  # it imports pytest, which the program does not need

    ids = [f"--re{kind}id={40_000 + os.getpid() % 20_000}" for kind in "ug"]
    user = ["setpriv", *ids, "--clear-groups", *MAY_READ] if os.geteuid() == 0 else []
    head = "import os, resource, sys, time, sexton\nfrom support import limits, procs\n"
    env = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(__file__))}
    argv = [*prefix, *user, sys.executable, "-c", head + textwrap.dedent(source)]
    done = subprocess.run(argv, cwd="/", env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done
