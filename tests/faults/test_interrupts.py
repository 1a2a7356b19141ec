"""Ctrl-C, typed at a real terminal."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from support import procs

# Gives the terminal to the interpreter, and undoes a SIGINT that the test run ignores.
LOGIN = """if True:
    import os, signal, sys
    os.login_tty(0)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""
STUBBORN = "trap 'touch asked' TERM; touch began; while :; do sleep 0.05; done"


class Terminal:
    def __init__(self, directory, *argv):
        self.fd, theirs = os.openpty()
        os.set_blocking(self.fd, False)
        self.shown = b""
        command = [sys.executable, "-c", LOGIN, *argv]
        env = {**os.environ, "TERM": "dumb", "HOME": str(directory)}
        self.process = subprocess.Popen(command, stdin=theirs, cwd=directory, env=env)
        os.close(theirs)

    def type(self, text):
        os.write(self.fd, text.encode())

    def shows(self, text):
        with contextlib.suppress(OSError):
            self.shown += os.read(self.fd, 1 << 16)
        return text.encode() in self.shown

    def expect(self, text):
        procs.until(lambda: self.shows(text))
        self.shown = self.shown.partition(text.encode())[2]

    def interrupt(self):
        """Python misses a signal that comes just before it begins to wait for a lock."""
        procs.until(lambda: all(procs.state(pid) == "S" for pid in self._threads()))
        self.type("\x03")

    def _threads(self):
        return os.listdir(f"/proc/{self.process.pid}/task")


@pytest.fixture
def python(tmp_path):
    terminals = []
    yield lambda *argv: terminals.append(Terminal(tmp_path, *argv)) or terminals[-1]
    for terminal in terminals:
        terminal.process.kill()
        terminal.process.wait()
        os.close(terminal.fd)


def script(command, ending):
    start = f"pool.options(grace='1h').command({command!r})"
    body = f"job = {start}; pool.command('touch queued'); print('sub' + 'mitted')"
    return "import sexton\n" + ending.format(body)


ENDINGS = pytest.mark.parametrize(
    "ending",
    [
        "with sexton.Pool(1) as pool: {}; job.result()",
        "with sexton.Pool(1) as pool: {}",
        "pool = sexton.Pool(1); {}; job.result()",
    ],
    ids=["inside-with", "leaving-with", "no-with"],
)


@ENDINGS
def test_once_cancels(python, tmp_path, ending):
    polite = STUBBORN.replace("touch asked", ": > asked; exit")
    terminal = python("-c", script(polite, ending))
    terminal.expect("submitted")
    procs.until((tmp_path / "began").exists)
    terminal.interrupt()
    assert terminal.process.wait(30) == -signal.SIGINT
    assert procs.below() == []
    assert sorted(os.listdir(tmp_path)) == ["asked", "began"]


@ENDINGS
def test_twice_kills(python, tmp_path, ending):
    terminal = python("-c", script(STUBBORN.replace("touch asked", ": > asked"), ending))
    terminal.expect("submitted")
    procs.until((tmp_path / "began").exists)
    terminal.interrupt()
    procs.until((tmp_path / "asked").exists)
    assert terminal.process.poll() is None
    terminal.interrupt()
    assert terminal.process.wait(30) == -signal.SIGINT
    assert procs.below() == []


def test_at_the_prompt_only_the_wait_is_interrupted(python, tmp_path):
    terminal = python("-q")
    terminal.type("import os, sexton, time; pool = sexton.Pool(1)\n")
    terminal.type("job = pool.command('until [ -e gate ]; do sleep 0.02; done; echo fini$1shed')\n")
    terminal.type("print('wait' + 'ing'); job.result()\n")
    terminal.expect("waiting")
    terminal.interrupt()
    terminal.expect("KeyboardInterrupt")
    (tmp_path / "gate").touch()
    terminal.type("job.result().stdout\n")
    terminal.expect("finished")
    # An interrupt of long ago is no reason to cancel what is pending at exit.
    terminal.type("last = pool.command('sleep 0.2; touch last'); exit()\n")
    assert terminal.process.wait(30) == 0
    assert (tmp_path / "last").exists()
