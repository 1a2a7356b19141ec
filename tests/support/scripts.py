"""Runs a script as a program of its own, in the current directory."""

import subprocess
import sys
import textwrap
from pathlib import Path

from support import procs


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))


def start(source, *arguments):
    """The script has imported sexton, and its stdout and stderr are pipes."""
    write("main.py", f"import sexton\n{textwrap.dedent(source)}")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "main.py", *arguments], text=True, **pipes)


def run(source, *arguments):
    """Returns its stdout and stderr. It must succeed."""
    with procs.outwaiting_multiprocessing(), start(source, *arguments) as process:
        try:
            stdout, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0, stdout + stderr
    return stdout, stderr


def quietly(source, *arguments):
    stdout, stderr = run(source, *arguments)
    assert stderr == ""
    return stdout
