"""Each program in `programs/` prints the same on ProcessPoolExecutor and on sexton.

A program is `programs/SUBJECT/NAME.py`, or a folder `programs/SUBJECT/NAME/` with a `main.py`. If
the folder has a file `arguments`, Python is started with those instead, such as `-m pkg.mod`.
A program gets its pool by `from executor import Pool`, prints the same in every run, and relies on
none of the differences that the manual lists. The peer forks, unless given an `mp_context`.

Only the subject `scientific` needs more than the standard library: `-k "not scientific"` omits it.
To run a program by hand: `EXECUTOR=sexton PYTHONPATH=tests/programs python PROGRAM`, or `=peer`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import procs

ROOT = Path(__file__).parents[1] / "programs"
PROGRAMS = sorted(path for path in ROOT.glob("[a-z]*/[a-z]*") if path.suffix in ("", ".py"))
COMPLAINT = re.compile(
    r"Traceback|Exception ignored|\w*Warning\b|\bwarning:|^sexton:", re.MULTILINE
)


def run(program, executor, directory):
    """Runs a copy of the program in a new directory, and waits for all that it started."""
    if program.is_dir():
        shutil.copytree(program, directory)
    else:
        directory.mkdir()
        shutil.copy(program, directory / "main.py")
    shutil.copy(ROOT / "executor.py", directory)
    listed = directory / "arguments"
    arguments = shlex.split(listed.read_text()) if listed.exists() else ["main.py"]
    before = set(procs.below())
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=directory,
        env=os.environ | {"EXECUTOR": executor},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=50,
    )
    # multiprocessing's resource tracker ends a moment after the program does.
    procs.until(lambda: not any(map(procs.alive, set(procs.below()) - before)))
    assert done.returncode == 0, f"on {executor}:\n{done.stdout}{done.stderr}"
    return done


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_program_agrees_with_process_pool_executor(program, tmp_path):
    peer = run(program, "peer", tmp_path / "peer")
    assert peer.stdout.strip()
    ours = run(program, "sexton", tmp_path / "sexton")
    assert ours.stdout == peer.stdout, ours.stderr
    assert set(COMPLAINT.findall(ours.stderr)) <= set(COMPLAINT.findall(peer.stderr)), ours.stderr
