"""Starts the `sexton` command as a user does."""

import contextlib
import os
import select
import shlex
import signal
import subprocess
import sys

from support import procs

COMMAND = [sys.executable, "-m", "sexton"]


def words(line, *more):
    """`line` is split as a shell would, and the rest are taken as they are."""
    return [*COMMAND, *shlex.split(line), *map(os.fsdecode, more)]


def reset_signals():
    """For `preexec_fn`. Tests that are started with `&` or `nohup` inherit these ignored."""
    for signum in (signal.SIGINT, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(signum, signal.SIG_DFL)


def _settings(given):
    stdin = {} if "input" in given else {"stdin": subprocess.DEVNULL}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return stdin | pipes | {"preexec_fn": reset_signals} | given


def sexton(line, *more, **given):
    """Runs it to its end. Output is bytes."""
    return subprocess.run(words(line, *more), timeout=60, **_settings(given))


@contextlib.contextmanager
def started(line, *more, **given):
    """Gives the process, with unbuffered pipes, and kills it if the block leaves it running."""
    with subprocess.Popen(words(line, *more), bufsize=0, **_settings(given)) as process:
        try:
            yield process
        finally:
            process.kill()


def read_line(stream):
    assert select.select([stream], [], [], 30)[0], "nothing was written"
    return stream.readline()


def sleepers(count):
    """Waits until this many processes are `sleep 600`, and returns them."""

    def found():
        pids = [pid for pid in procs.below() if procs.command(pid) == "sleep 600"]
        return len(pids) == count and pids

    return procs.until(found)


def wait_for_file(name):
    """Shell text with which a job waits for the test, or for another job."""
    return f"until [ -e {name} ]; do sleep 0.01; done"
